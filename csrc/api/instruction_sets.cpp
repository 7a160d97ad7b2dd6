#include "api/instruction_sets.hpp"

#include <atomic>
#include <cctype>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "runtime/processor.hpp"

namespace attention {

namespace baseline {
extern const Kernel kKernel;
}
namespace avx2 {
extern const Kernel kKernel;
}
namespace avx512 {
extern const Kernel kKernel;
}

namespace {

struct Build {
  InstructionSet set;
  bool Processor::* needs;
};

constexpr Build kBuilds[] = {
#if defined(HAS_baseline) && defined(__aarch64__)
    {{"neon", baseline::kKernel}, nullptr},
#elif defined(HAS_baseline)
    {{"baseline", baseline::kKernel}, nullptr},
#endif
#ifdef HAS_avx2
    {{"avx2", avx2::kKernel}, &Processor::avx2},
#endif
#ifdef HAS_avx512
    {{"avx512", avx512::kKernel}, &Processor::avx512},
#endif
};

std::atomic<const InstructionSet*> chosen{nullptr};

}  // namespace

const InstructionSet* runnable_instruction_set(int place) {
  for (const auto& [set, needs] : kBuilds) {
    if ((!needs || processor().*needs) && place-- == 0) return &set;
  }
  return nullptr;
}

void use_instruction_set(const char* given) {
  std::string name = given ? given : "", all;
  for (char& letter : name) letter = std::tolower(static_cast<unsigned char>(letter));
  const InstructionSet* found = nullptr;
  for (int place = 0; const InstructionSet* set = runnable_instruction_set(place); ++place) {
    if (name.empty() || name == set->name) found = set;
    all += (place ? ", " : "") + std::string(set->name);
  }
  if (all.empty())
    throw std::invalid_argument("the library was built for another CPU; build it again");
  if (!found) {
    throw std::invalid_argument("CAUSAL_ATTENTION_ISA is '" + name +
                                "'; expected one that this CPU runs: " + all);
  }
  chosen = found;
}

const InstructionSet& instruction_set() {
  if (!chosen) use_instruction_set(std::getenv("CAUSAL_ATTENTION_ISA"));
  return *chosen;
}

}  // namespace attention
