// Runs a score program on a tile. It takes one instruction at a time over a strip of 32 keys by one
// vector of rows, so that dispatch costs little and the registers stay in L1.
#pragma once

#include "score_program.hpp"
#include "tiles/query_block.hpp"

namespace attention::ISA {

template <class T>
class Interpreter {
 public:
  explicit Interpreter(const ScoreProgram& program);

  // `tiles` are [key][lane], in the order of TileRegister.
  void run(const std::vector<Instruction>& code, const Panel<T>& panel, TileKeys keys,
           const std::array<T*, kTileRegisters>& tiles);

  // Adds what `add_to` has gathered to the tables' gradients. Threads must take turns at this.
  void hand_in();

 private:
  static constexpr int kStrip = 32;

  struct Register {
    T* first;
    Index step;  // from key to key
  };

  // This thread's share of a table's gradient, which is 0 outside [begin, end).
  struct Share {
    std::unique_ptr<double, void (*)(void*)> sums{nullptr, std::free};
    Index begin = 0, end = 0;
  };

  void execute(const Instruction& instruction, const Panel<T>& panel, int lane, Index next_key,
               int keys);
  void add_to(const Instruction& instruction, int rows, int count);

  const ScoreProgram& program_;
  std::vector<Register> registers_;
  Buffer<T> cells_;
  std::vector<Share> shares_;
};

}  // namespace attention::ISA
