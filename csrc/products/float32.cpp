// Exact products for float32, and for the half types and caches, which it widens.

#include "kernel/backward.hpp"
#include "kernel/prefill.hpp"
#include "products/floats.hpp"

namespace attention::ISA {

extern const ForwardPass<float> kFloat32Decode;

extern constinit const Product<float> kFloat32{"float32", &kFloat32Decode,
                                               &kPrefill<FloatProduct<float>>,
                                               &kBackward<FloatGradientProduct<float>>};

}  // namespace attention::ISA
