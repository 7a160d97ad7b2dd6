// Reads the `ScoreProgram` of _call.py. Its code is checked, so that no mistake in it can touch
// memory outside the registers and the tables.
#pragma once

#include "hosts/python/arrays.hpp"  // Python.h must come first
#include "score_program.hpp"

namespace attention {

#define AS_TEXT(name) #name,
constexpr const char* kOperationNames[] = {SCORE_OPERATIONS(AS_TEXT) nullptr};
#undef AS_TEXT

class PythonScoreProgram : public ScoreProgram {
 public:
  // The arrays are NumPy's, and `given` keeps them alive.
  PythonScoreProgram(Object given, Type sum_type) {
    const Object all = python::item(given, 2), gradients = python::item(given, 3);
    for (Py_ssize_t i = 0; i < PyTuple_Size(all); ++i) {
      const auto [entries, size] = flat(python::item(all, i), size_of(sum_type));
      const auto [gradient, sums] = flat(python::item(gradients, i), sizeof(double));
      check(size > 0 && (!gradient || sums == size));
      tables.push_back({entries, size, static_cast<double*>(gradient)});
    }
    forward = read_code(python::item(given, 0));
    backward = read_code(python::item(given, 1));
    may_fail = std::any_of(forward.begin(), forward.end(),
                           [](const Instruction& each) { return each.target == kOutcome; });
  }

 private:
  static void check(bool holds) {
    if (!holds) throw std::invalid_argument("the score program is malformed");
  }

  static std::pair<void*, Index> flat(Object array, int width) {
    if (array == Py_None) return {};
    const ca_array found = Arrays(Py_None).read(array, PyBUF_C_CONTIGUOUS);
    check(size_of(Type(found.type)) == width);
    return {found.data, found.shape[0] * found.shape[1]};
  }

  std::vector<Instruction> read_code(Object array) const {
    const auto [data, size] = flat(array, sizeof(Index));
    const auto* first = static_cast<const Instruction*>(data);
    const std::vector<Instruction> code(first, first + size * sizeof(Index) / sizeof(Instruction));
    Index registers = kTileRegisters;  // a new one is numbered next
    for (const auto& [operation, target, operands, varies_by_key] : code) {
      const bool has_table = operation == Operation::load || operation == Operation::add_to;
      check(Operation() <= operation && operation < Operation::count);
      for (int i = 0; i < 3 && operation != Operation::constant; ++i)
        check(0 <= operands[i] &&
              operands[i] < (has_table && i == 1 ? std::ssize(tables) : registers));
      check(operation != Operation::add_to || tables[operands[1]].gradient);
      check(0 <= target && target <= registers && target < kMostRegisters);
      registers = std::max(registers, target + 1);
    }
    return code;
  }
};

}  // namespace attention
