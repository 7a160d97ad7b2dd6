#include "runtime/processor.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace attention {
namespace {

#if defined(__x86_64__)
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

bool has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

// The registers that the operating system saves, a bit for each kind.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

Processor ask() {
  constexpr unsigned kYmm = 0x06, kZmm = 0xe0;
  const Leaf extended(7, 0);
  Processor found;
  found.avx2 = has_all(Leaf(1, 0).c, bit_OSXSAVE | bit_FMA | bit_F16C) &&
               has_all(extended.b, bit_AVX2) && has_all(saved_registers(), kYmm);
  found.avx512 = found.avx2 && has_all(saved_registers(), kZmm) &&
                 has_all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  found.avx_vnni = Leaf(7, 1).a >> 4 & 1;
  found.avx512_vnni = extended.c >> 11 & 1;
  const unsigned version = Leaf(1, 0).a, family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
  const bool is_amd = Leaf(0, 0).b == signature_AMD_ebx;
  found.one_integer_multiplier = is_amd && family < 0x19;
  found.fast_bf16 = is_amd && Leaf(7, 1).a >> 5 & 1;  // Intel's is reported to be slower
  return found;
}
#elif defined(__aarch64__) && defined(__linux__)
Processor ask() {
  return {.arm_dot = bool(getauxval(AT_HWCAP) >> 20 & 1),
          .fast_bf16 = bool(getauxval(AT_HWCAP2) >> 14 & 1)};
}
#elif defined(__ARM_FEATURE_DOTPROD)
// Apple's all have it. Their BF16 is left out: it is reported to be slower than their floats.
Processor ask() { return {.arm_dot = true}; }
#else
Processor ask() { return {}; }
#endif

}  // namespace

std::atomic<bool> narrows_anyway{false};

const Processor& processor() {
  static const Processor found = ask();
  return found;
}

}  // namespace attention
