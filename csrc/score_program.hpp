// A function of a score and its indices, as straight-line code for tiles/interpreter.hpp.
// compat/_flex/assembly.py writes it.
//
// A register holds floats of the sum type, or integers of the same width. True is 1 and false is 0.
#pragma once

#include <atomic>
#include <vector>

#include "call.hpp"

namespace attention {

// `constant` has its bits in place of the first operand. `load` and `add_to` have a table's number
// in place of the second, and take an index from the first; `add_to` adds the third to that entry's
// gradient. Names that end in an underscore work on integers.
// clang-format off
#define SCORE_OPERATIONS(X)                                                                      \
  X(constant) X(batch) X(head) X(query) X(key) X(load) X(add_to) X(copy) X(select)               \
  X(add) X(subtract) X(multiply) X(divide) X(minimum) X(maximum) X(less) X(less_equal) X(equal)  \
  X(floor) X(sqrt) X(exp) X(expm1) X(log) X(log1p) X(tanh) X(sigmoid) X(sin) X(cos) X(erf)       \
  X(power) X(atan2) X(remainder) X(round_to_float32) X(round_to_float16) X(round_to_bfloat16)    \
  X(to_float) X(to_integer) X(add_) X(subtract_) X(multiply_) X(floor_divide_) X(minimum_)       \
  X(maximum_) X(less_) X(less_equal_) X(equal_) X(and_) X(or_) X(xor_) X(shift_left_)            \
  X(shift_right_) X(exp2) X(log2)
// clang-format on

#define AS_ENUMERATOR(name) name,
enum class Operation : Index { SCORE_OPERATIONS(AS_ENUMERATOR) count };
#undef AS_ENUMERATOR

// The first registers are tiles of the pass that runs the code.
enum TileRegister {
  kScores,   // forward replaces them
  kOutcome,  // forward: not 0 where the function has failed. Backward: dS, which it replaces
  kWeights,  // backward only; hidden pairs have 0
  kTileRegisters
};

struct Instruction {
  Operation operation;
  Index target, operands[3];
  Index varies_by_key;  // if not, it runs once for a vector of rows, and its register is its own
};

struct ScoreProgram {
  static constexpr Index kMostRegisters = 1024;

  struct Table {
    const void* entries;  // as wide as a register's lanes
    Index size;           // at least 1
    double* gradient;     // or null; backward adds to it
  };

  std::vector<Instruction> forward, backward;
  std::vector<Table> tables;
  bool may_fail = false;                        // whether forward writes kOutcome
  mutable std::atomic<bool> has_failed{false};  // on a pair that the mask shows

  bool learns() const {
    return std::any_of(tables.begin(), tables.end(), [](auto& table) { return table.gradient; });
  }
};

}  // namespace attention
