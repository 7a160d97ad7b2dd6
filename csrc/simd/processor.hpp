// What the CPU can run. It is asked directly: the compilers' own checks need a library that not
// every toolchain links.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace attention {

#if defined(__x86_64__)
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

inline bool has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

// The registers that the operating system saves, a bit for each kind.
inline unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

// Slowest first.
inline std::vector<const char*> runnable_builds() {
#if defined(PORTABLE_LANES16)
  return {"lanes16"};
#elif defined(__aarch64__)
  return {"neon"};
#else
  constexpr unsigned kYmm = 0x06, kZmm = 0xe0;
  const unsigned extended = Leaf(7, 0).b;
  if (!has_all(Leaf(1, 0).c, bit_OSXSAVE | bit_FMA | bit_F16C) || !has_all(extended, bit_AVX2) ||
      !has_all(saved_registers(), kYmm)) {
    return {"baseline"};
  }
  if (!has_all(extended, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) ||
      !has_all(saved_registers(), kZmm)) {
    return {"baseline", "avx2"};
  }
  return {"baseline", "avx2", "avx512"};
#endif
}

}  // namespace attention
