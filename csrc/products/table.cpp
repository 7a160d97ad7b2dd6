// The products, narrowest first. Each is defined in the file of its name.

#include "kernel/passes.hpp"
#include "kernel/product.hpp"

namespace attention::ISA {

extern const Product<float> kIntegers, kInt8, kBFloat16, kInt16, kFloat32;
extern const Product<double> kFloat64;

constexpr const Product<float>* kSummingInFloat32[] = {&kIntegers, &kInt8, &kBFloat16, &kInt16,
                                                       &kFloat32};
constexpr const Product<double>* kSummingInFloat64[] = {&kFloat64};

template <>
std::span<const Product<float>* const> products() {
  return kSummingInFloat32;
}
template <>
std::span<const Product<double>* const> products() {
  return kSummingInFloat64;
}

static const char* product_name(int place) {
  const int first_wide = place_in_table<double>(0);
  if (place < first_wide) return kSummingInFloat32[place]->name;
  return place - first_wide < std::ssize(kSummingInFloat64)
             ? kSummingInFloat64[place - first_wide]->name
             : nullptr;
}

// Constant, so that loading the library runs no instruction of a set that the CPU may lack.
extern constinit const Kernel kKernel{forward, backward, transfer, product_name};

}  // namespace attention::ISA
