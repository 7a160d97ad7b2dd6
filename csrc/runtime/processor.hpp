// What the CPU can run. It is asked directly: the compilers' own checks need a library that not
// every toolchain links.
#pragma once

namespace attention {

struct Processor {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // F, DQ, BW and VL
  bool avx_vnni = false, avx512_vnni = false;
};

const Processor& processor();

}  // namespace attention
