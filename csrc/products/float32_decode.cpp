// The part of float32.cpp that takes longest to compile, apart so that both compile at once.

#include "kernel/decode.hpp"
#include "products/floats_decode.hpp"

namespace attention::ISA {

extern constinit const ForwardPass<float> kFloat32Decode = kDecode<FloatDecodeProduct<float>>;

}  // namespace attention::ISA
