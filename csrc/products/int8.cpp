// "medium": prefill in 8-bit integers, four to a lane, with VNNI or Arm's dot products.

#include "kernel/prefill.hpp"
#include "products/narrow/forward.hpp"

namespace attention::ISA {
namespace {

// The left bytes are signed. Arm's instruction takes the right ones as signed too, and x86's not.
#if defined(ISA_NEON)
constexpr bool kRightIsSigned = true;
#else
constexpr bool kRightIsSigned = false;
#endif

// What the instructions do, for tests on CPUs that lack them.
struct ModelDot {
  template <int Row, int Vector>
  static INLINE Vec<Packed> add(Vec<Packed> sum, const Packed* scalars, const Packed* vectors) {
    const Vec<Pair> left = splat(scalars[Row]), right = load(vectors + Vector * kWidth);
    for_each_constant<2>([&](auto i) INLINE_LAMBDA {
      Vec<Pair> bytes = field_of_each_half<8, i.value>(right);
      if (!kRightIsSigned) bytes &= 0x00ff00ff;
      sum = add_pair_products<false>(sum, field_of_each_half<8, i.value>(left), &bytes);
    });
    return sum;
  }
};

struct ByteDot {
  template <int Row, int Vector>
  static INLINE Vec<Packed> add(Vec<Packed> sum, const Packed* scalars, const Packed* vectors) {
#if defined(ISA_AVX512)
    asm("vpdpbusd %2, %1, %0"
        : "+v"(sum)
        : "v"(load(vectors + Vector * kWidth)), "v"(splat(scalars[Row])));
#elif defined(ISA_AVX2)
    asm("%{vex%} vpdpbusd %2, %1, %0"
        : "+x"(sum)
        : "x"(load(vectors + Vector * kWidth)), "x"(splat(scalars[Row])));
#elif defined(ISA_NEON)
    sum = add_byte_products<Row>(sum, load(vectors + Vector * kWidth), load(scalars));
#else
    sum = ModelDot::add<Row, Vector>(sum, scalars, vectors);
#endif
    return sum;
  }
};

struct Int8Format {
  static constexpr int kSteps = 4, kExpTerms = 2;
  static constexpr bool kIsFloat = false, kRotates = true;
  static constexpr float kLongest = 0;

  static constexpr float most(Side side) { return side == Side::weights ? 255 : 127; }
  static constexpr float offset(Side side) {
    if (side == Side::left) return 0;
    return (side == Side::right ? 128 : 0) - (kRightIsSigned ? 128 : 0);
  }

  static bool has_instruction() { return has_vnni() || processor().arm_dot; }

  static bool serves(const Call& call) {
    return call.precision == CA_PRECISION_MEDIUM && (has_instruction() || narrows_anyway);
  }

  // Scores with a standard deviation of 1 err by 0.01.
  static float most_score_error(const Call&) { return 0.2f; }

  static INLINE Words<float> pack(const Words<float>* bits) {
    const auto join = [](Words<float> low, Words<float> high, int width) INLINE_LAMBDA {
      const unsigned mask = (1u << width) - 1;
      return (low & mask) | high << width;
    };
    return join(join(bits[0], bits[1], 8), join(bits[2], bits[3], 8), 16);
  }

  template <class Action>
  static void with_dot(Action action) {
    has_instruction() ? action(ByteDot()) : action(ModelDot());
  }
};

}  // namespace

extern constinit const Product<float> kInt8{"int8", nullptr, &kPrefill<NarrowProduct<Int8Format>>,
                                            nullptr};

}  // namespace attention::ISA
