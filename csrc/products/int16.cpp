// "high" on x86-64: prefill and backward in pairs of 16-bit integers.

#include "kernel/backward.hpp"
#include "kernel/prefill.hpp"
#include "products/narrow/backward.hpp"

namespace attention::ISA {
namespace {

template <bool Vnni>
struct PairDot {
  template <int Row, int Vector>
  static INLINE Vec<Packed> add(Vec<Packed> sum, const Packed* scalars, const Packed* vectors) {
    // With 16 registers, the products need the third vector's.
    constexpr bool kInMemory = Vector == 2 && kRegisters == 16;
    return add_pair_products<Vnni, kInMemory>(sum, splat(scalars[Row]),
                                              reinterpret_cast<const Vec<Pair>*>(vectors) + Vector);
  }
};

struct Int16Format {
  static constexpr int kSteps = 2, kExpTerms = 4;
  static constexpr bool kIsFloat = false, kRotates = false;
  static constexpr float kLongest = 46000;  // its square is below 2^31

  static constexpr float most(Side) { return 32767; }
  static constexpr float offset(Side) { return 0; }

  static bool serves(const Call& call) {
    return call.precision >= CA_PRECISION_HIGH && (pairs_are_faster() || narrows_anyway);
  }

  // Below what rounding the result to float16 costs, or to bfloat16 if that is its type.
  static float most_score_error(const Call& call) {
    return call.q.type == Type::bfloat16 ? 1e-3f : 4e-4f;
  }

  static INLINE Words<float> pack(const Words<float>* bits) {
#if defined(ISA_AVX2)
    return (Words<float>)_mm256_blend_epi16((__m256i)bits[0], (__m256i)(bits[1] << 16), 0xaa);
#else
    return (bits[0] & 0xffff) | bits[1] << 16;
#endif
  }

  template <class Action>
  static void with_dot(Action action) {
    has_vnni() ? action(PairDot<kMayHaveVnni>()) : action(PairDot<false>());
  }
};

}  // namespace

extern constinit const Product<float> kInt16{"int16", nullptr,
                                             &kPrefill<NarrowProduct<Int16Format>>,
                                             &kBackward<NarrowGradientProduct<Int16Format>>};

}  // namespace attention::ISA
