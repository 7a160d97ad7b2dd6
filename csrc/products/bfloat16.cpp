// "high" in pairs of bfloat16, if q, K and V are that. Only the weights and their gradients are
// rounded.

#include "kernel/backward.hpp"
#include "kernel/prefill.hpp"
#include "products/narrow/backward.hpp"

namespace attention::ISA {

#if defined(ISA_NEON) || defined(ISA_AVX512)
namespace {

struct BFloatDot {
  template <int Row, int Vector>
  static INLINE Vec<Packed> add(Vec<Packed> sum, const Packed* scalars, const Packed* vectors) {
#if defined(ISA_AVX512)
    asm("vdpbf16ps %2, %1, %0"
        : "+v"(sum)
        : "v"(load(vectors + Vector * kWidth)), "v"(splat(scalars[Row])));
#else
    asm(ARM_EXTENSION("bf16") "bfdot %0.4s, %1.8h, %2.2h[%3]"
        : "+w"(sum)
        : "w"(load(vectors + Vector * kWidth)), "w"(load(scalars)), "i"(Row));
#endif
    return sum;
  }
};

struct BFloatFormat {
  static constexpr int kSteps = 2, kExpTerms = 3;
  static constexpr bool kIsFloat = true, kRotates = false;
  static constexpr float kLongest = 0;

  static constexpr float most(Side) { return 0; }
  static constexpr float offset(Side) { return 0; }

  // q comes times the scale, which must divide out again.
  static bool serves(const Call& call) {
    const Type type = Type::bfloat16;
    return call.precision >= CA_PRECISION_HIGH && processor().fast_bf16 && call.q.type == type &&
           call.source.k.type == type && call.source.v.type == type &&
           std::abs(std::log10(std::abs(call.scale))) < 6;
  }

  static float most_score_error(const Call&) { return 0; }

  static INLINE Words<float> pack(const Words<float>* bits) {
#if defined(ISA_AVX512)
    return (bits[0] + 0x8000) >> 16 | ((bits[1] + 0x8000) & 0xffff0000);
#else
    return (Words<float>)vtrn2q_u16((uint16x8_t)(bits[0] + 0x8000), (uint16x8_t)(bits[1] + 0x8000));
#endif
  }

  template <class Action>
  static void with_dot(Action action) {
    action(BFloatDot());
  }
};

}  // namespace

extern constinit const Product<float> kBFloat16{"bfloat16", nullptr,
                                                &kPrefill<NarrowProduct<BFloatFormat>>,
                                                &kBackward<NarrowGradientProduct<BFloatFormat>>};
#else
extern constinit const Product<float> kBFloat16{"bfloat16", nullptr, nullptr, nullptr};
#endif

}  // namespace attention::ISA
