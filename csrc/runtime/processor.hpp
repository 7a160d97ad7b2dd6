// What the CPU can run. It is asked directly: the compilers' own checks need a library that not
// every toolchain links.
#pragma once

#include <atomic>

namespace attention {

struct Processor {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // F, DQ, BW and VL
  bool avx_vnni = false, avx512_vnni = false;
  bool one_integer_multiplier = false;  // beside two for floats, as in AMD's before Zen 3
  bool arm_dot = false;
  bool fast_bf16 = false;  // multiplies pairs of bfloat16 as fast as single floats
};

const Processor& processor();

// For tests: runs the integer products also where they are slower, on a model of their instruction.
extern std::atomic<bool> narrows_anyway;

}  // namespace attention
