// Exact products for a q of float64.

#include "kernel/backward.hpp"
#include "kernel/decode.hpp"
#include "kernel/prefill.hpp"
#include "products/floats.hpp"
#include "products/floats_decode.hpp"

namespace attention::ISA {

extern constinit const Product<double> kFloat64{"float64", &kDecode<FloatDecodeProduct<double>>,
                                                &kPrefill<FloatProduct<double>>,
                                                &kBackward<FloatGradientProduct<double>>};

}  // namespace attention::ISA
