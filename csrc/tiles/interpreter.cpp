#include "tiles/interpreter.hpp"

#include "simd/functions.hpp"

namespace attention::ISA {
namespace {

Index registers_in(const ScoreProgram& program) {
  Index count = kTileRegisters;
  for (const auto* code : {&program.forward, &program.backward}) {
    for (const Instruction& instruction : *code) count = std::max(count, instruction.target + 1);
  }
  return count;
}

// A vector of indices into a table. Hidden pairs may have any, so they are clamped.
template <class T>
struct Places {
  Integers<T> at;
  bool are_same, are_in_order;

  INLINE Places(Vec<T> given, Index size) {
    const Bits<T> last = Bits<T>{} + static_cast<std::make_unsigned_t<Integer<T>>>(size - 1);
    at = (Integers<T>)((Bits<T>)given < last ? (Bits<T>)given : last);
    Integers<T> lanes = {};
    UNROLL for (int i = 0; i < kLanes<T>; ++i) lanes[i] = i;
    are_same = !any<T>((Bits<T>)(at - at[0]));
    are_in_order = !any<T>((Bits<T>)(at - at[0] - lanes));
  }

  INLINE Vec<T> read(const T* entries) const {
    if (are_in_order) return load(entries + at[0]);
    if (are_same) return (Vec<T>)splat(read_bytes<Integer<T>>(entries + at[0]));
    Integers<T> found = {};
    UNROLL for (int i = 0; i < kLanes<T>; ++i) found[i] = read_bytes<Integer<T>>(entries + at[i]);
    return (Vec<T>)found;
  }

  INLINE void add(double* sums, Vec<T> terms) const {
    if (are_same) {
      UNROLL for (int span = kLanes<T> / 2; span; span /= 2) {
        UNROLL for (int i = 0; i < span; ++i) terms[i] += terms[i + span];
      }
      sums[at[0]] += terms[0];
    } else if (are_in_order) {
      using Wide = Vec<T, double>;
      const Wide total = read_bytes<Wide>(sums + at[0]) + __builtin_convertvector(terms, Wide);
      std::memcpy(sums + at[0], &total, sizeof total);
    } else {
      for (int i = 0; i < kLanes<T>; ++i) sums[at[i]] += terms[i];
    }
  }
};

// A divisor of 0 counts as 1; the program reports it itself.
template <class T>
INLINE Integers<T> floor_divide(Integers<T> a, Integers<T> b) {
  const Integers<T> divisor = ((b == 0) | (b == -1)) ? 1 : b;
  Integers<T> quotient;
  if constexpr (sizeof(T) == 4) {  // doubles divide these exactly, and in vectors
    using Wide = Vec<T, double>;
    quotient = __builtin_convertvector(
        __builtin_convertvector(a, Wide) / __builtin_convertvector(divisor, Wide), Integers<T>);
  } else {
    quotient = a / divisor;
  }
  quotient += (quotient * divisor != a) & ((a ^ divisor) < 0);
  return b == -1 ? (Integers<T>)-(Bits<T>)a : quotient;
}

}  // namespace

template <class T>
Interpreter<T>::Interpreter(const ScoreProgram& program)
    : program_(program),
      registers_(registers_in(program)),
      cells_(std::ssize(registers_) * (kStrip + 1) * kLanes<T>),
      shares_(program.tables.size()) {
  for (Index i = 0; i < std::ssize(registers_); ++i)
    registers_[i] = {cells_ + i * (kStrip + 1) * kLanes<T>, 0};
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    if (!program.tables[i].gradient) continue;
    // Pages that are never touched then take no memory.
    shares_[i].sums.reset(
        static_cast<double*>(std::calloc(program.tables[i].size, sizeof(double))));
    if (!shares_[i].sums) throw std::bad_alloc();
  }
}

template <class T>
void Interpreter<T>::run(const std::vector<Instruction>& code, const Panel<T>& panel, TileKeys keys,
                         const std::array<T*, kTileRegisters>& tiles) {
  for (int lane = 0; lane < panel.lanes(); lane += kLanes<T>) {
    for (int key = keys.begin; key < keys.end; key += kStrip) {
      for (int i = 0; i < kTileRegisters; ++i)
        registers_[i] = {tiles[i] + key * kPanel<T> + lane, kPanel<T>};
      for (const Instruction& instruction : code) {
        if (instruction.varies_by_key || key == keys.begin) {
          execute(instruction, panel, lane, keys.first_key() + key,
                  instruction.varies_by_key ? std::min(kStrip, keys.end - key) : 1);
        }
      }
    }
  }
}

template <class T>
void Interpreter<T>::execute(const Instruction& instruction, const Panel<T>& panel, int lane,
                             Index next_key, int keys) {
  using V = Vec<T>;
  using I = Integers<T>;
  using U = Bits<T>;  // integers that may wrap
  constexpr int kWidth = 8 * sizeof(T);
  if (instruction.target >= kTileRegisters)
    registers_[instruction.target].step = instruction.varies_by_key ? kLanes<T> : 0;

  // target = function(operands), each read as the type that the function takes
  const auto each = [&]<class Function>(Function function) INLINE_LAMBDA {
    [&]<class Result, class... Types>(Result (Function::*)(Types...) const) INLINE_LAMBDA {
      [&]<std::size_t... Place>(std::index_sequence<Place...>) INLINE_LAMBDA {
        Register target = registers_[instruction.target];
        [[maybe_unused]] Register from[] = {registers_[instruction.operands[Place]]..., {}};
        _Pragma("GCC unroll 2") for (int i = 0; i < keys; ++i, target.first += target.step) {
          store(target.first, (V)function((Types)load(from[Place].first)...));
          ((from[Place].first += from[Place].step), ...);
        }
      }(std::index_sequence_for<Types...>());
    }(&Function::operator());
  };
  const auto by_lane = [&](const Index* indices) INLINE_LAMBDA {
    I found = {};
    for (int i = 0; i < kLanes<T>; ++i) found[i] = static_cast<Integer<T>>(indices[lane + i]);
    each([=] { return found; });
  };
  const auto rounded = [](V x, auto narrow) INLINE_LAMBDA {
    float floats[kLanes<float>] = {};
    T wide[kLanes<T>];
    store(wide, x);
    std::copy_n(wide, kLanes<T>, floats);
    store(floats, narrow(load(floats)));
    std::copy_n(floats, kLanes<T>, wide);
    return load(wide);
  };

  switch (instruction.operation) {
    using enum Operation;
    case constant:
      return each([&] { return splat(static_cast<Integer<T>>(instruction.operands[0])); });
    case batch:
      return each([&] { return splat(static_cast<Integer<T>>(panel.batch)); });
    case head:
      return by_lane(panel.head);
    case query:
      return by_lane(panel.query);
    case key:
      return each([&] { return splat(static_cast<Integer<T>>(next_key++)); });
    case load: {
      const ScoreProgram::Table table = program_.tables[instruction.operands[1]];
      return each(
          [=](V a) { return Places<T>(a, table.size).read(static_cast<const T*>(table.entries)); });
    }
    case Operation::add_to:
      return this->add_to(instruction, panel.rows - lane, keys);
    case copy:
      return each([](V a) { return a; });
    case select:
      return each([](I a, I b, I c) { return a != 0 ? b : c; });
    case add:
      return each([](V a, V b) { return a + b; });
    case subtract:
      return each([](V a, V b) { return a - b; });
    case multiply:
      return each([](V a, V b) { return a * b; });
    case divide:
      return each([](V a, V b) { return a / b; });
    case minimum:
      return each([](V a, V b) { return ((a < b) | (a != a)) ? a : b; });
    case maximum:
      return each([](V a, V b) { return ((a > b) | (a != a)) ? a : b; });
    case less:
      return each([](V a, V b) { return -(a < b); });
    case less_equal:
      return each([](V a, V b) { return -(a <= b); });
    case equal:
      return each([](V a, V b) { return -(a == b); });
    case floor:
      return each([](V a) { return floor_of<T>(a); });
    case sqrt:
      return each([](V a) { return square_root(a); });
    case exp:
      return each([](V a) { return exp_of<T>(a); });
    case exp2:
      return each([](V a) { return exp2_of<T>(a); });
    case log2:
      return each([](V a) { return log_of<T, true>(a); });
    case expm1:
      return each([](V a) { return lane_by_lane<T>([](T x) { return std::expm1(x); }, a); });
    case log:
      return each([](V a) { return log_of<T>(a); });
    case log1p:
      return each([](V a) { return log1p_of<T>(a); });
    case tanh:
      return each([](V a) {
        V one[] = {a};
        tanh_in_place<T>(one, 1);
        return one[0];
      });
    case sigmoid:
      return each([](V a) {
        const V small = ISA::exp<T>(-magnitude<T>(a));
        return (a < 0 ? small : splat(T(1))) / (1 + small);
      });
    case sin:
      return each([](V a) { return sine_of<T>(a, 0); });
    case cos:
      return each([](V a) { return sine_of<T>(a, 1); });
    case erf:
      return each([](V a) { return lane_by_lane<T>([](T x) { return std::erf(x); }, a); });
    case power:
      return each(
          [](V a, V b) { return lane_by_lane<T>([](T x, T y) { return std::pow(x, y); }, a, b); });
    case atan2:
      return each([](V a, V b) {
        return lane_by_lane<T>([](T y, T x) { return std::atan2(y, x); }, a, b);
      });
    case remainder:  // with the sign of `a`
      return each(
          [](V a, V b) { return lane_by_lane<T>([](T x, T y) { return std::fmod(x, y); }, a, b); });
    case round_to_float32:
      return each([=](V a) { return rounded(a, [](auto x) { return x; }); });
    case round_to_float16:
      return each(
          [=](V a) { return rounded(a, [](auto x) { return from_half<float>(to_half(x)); }); });
    case round_to_bfloat16:
      return each([=](V a) {
        return rounded(a, [](auto x) { return (Vec<float>)(widen<float>(to_bfloat(x)) << 16); });
      });
    case to_float:
      return each([](I a) { return __builtin_convertvector(a, V); });
    case to_integer:  // what is out of range, or NaN, becomes the least
      return each([](V a) {
        const V least = splat(static_cast<T>(std::numeric_limits<Integer<T>>::min()));
        return __builtin_convertvector(magnitude<T>(a) < -least ? a : least, I);
      });
    case add_:
      return each([](U a, U b) { return a + b; });
    case subtract_:
      return each([](U a, U b) { return a - b; });
    case multiply_:
      return each([](U a, U b) { return a * b; });
    case floor_divide_:
      return each([](I a, I b) { return floor_divide<T>(a, b); });
    case minimum_:
      return each([](I a, I b) { return a < b ? a : b; });
    case maximum_:
      return each([](I a, I b) { return a > b ? a : b; });
    case less_:
      return each([](I a, I b) { return -(a < b); });
    case less_equal_:
      return each([](I a, I b) { return -(a <= b); });
    case equal_:
      return each([](I a, I b) { return -(a == b); });
    case and_:
      return each([](I a, I b) { return a & b; });
    case or_:
      return each([](I a, I b) { return a | b; });
    case xor_:
      return each([](I a, I b) { return a ^ b; });
    case shift_left_:
      return each([](U a, U b) { return b < kWidth ? a << (b % kWidth) : U{}; });
    case shift_right_:
      return each([](I a, U b) { return a >> (I)(b < kWidth ? b : kWidth - 1); });
    case count:
      return;
  }
}

// Lanes past the last row repeat it, and must not count twice.
template <class T>
void Interpreter<T>::add_to(const Instruction& instruction, int rows, int count) {
  const Register indices = registers_[instruction.operands[0]],
                 terms = registers_[instruction.operands[2]];
  const Index size = program_.tables[instruction.operands[1]].size;
  Share& share = shares_[instruction.operands[1]];
  Bits<T> is_row = {};
  for (int i = 0; i < std::min(rows, kLanes<T>); ++i) is_row[i] = ~is_row[i];
  Integers<T> least = splat(std::numeric_limits<Integer<T>>::max()), most = {};
  for (int key = 0; key < count;) {
    const Places<T> places(load(indices.first + key * indices.step), size);
    Vec<T> sum = {};
    do {
      sum += load(terms.first + key * terms.step);
    } while (++key < count && !indices.step);
    sum = (Vec<T>)((Bits<T>)sum & is_row);
    const auto counts = sum != 0;
    if (!any<T>((Bits<T>)counts)) continue;
    places.add(share.sums.get(), sum);
    least = (counts & (places.at < least)) ? places.at : least;
    most = (counts & (places.at > most)) ? places.at : most;
  }
  for (int i = 0; i < kLanes<T>; ++i) {
    if (least[i] > most[i]) continue;
    share.begin = share.end ? std::min<Index>(share.begin, least[i]) : least[i];
    share.end = std::max<Index>(share.end, most[i] + 1);
  }
}

template <class T>
void Interpreter<T>::hand_in() {
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    Share& share = shares_[i];
    for (Index at = share.begin; at < share.end; ++at)
      program_.tables[i].gradient[at] += std::exchange(share.sums.get()[at], 0);
    share.begin = share.end = 0;
  }
}

template class Interpreter<float>;
template class Interpreter<double>;

}  // namespace attention::ISA
