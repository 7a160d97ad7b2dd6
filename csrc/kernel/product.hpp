// A product is one way to multiply q with K, and the weights with V: in float32, say, or in 16-bit
// integers. It owns which calls it serves, how it lays out q, how it reads a tile from the stored
// type, and the multiplications. Scores, masks and softmax are floats, and the same for all.
//
// prefill.hpp, decode.hpp and backward.hpp each hold one loop, written over a class P of the
// product's, and say what P must provide. products/table.cpp lists the products.
#pragma once

#include <memory>
#include <span>

#include "runtime/function_ref.hpp"
#include "runtime/scheduler.hpp"
#include "sources/key_runs.hpp"

namespace attention::ISA {

template <class T>
class ForwardBlock;

// Gives the block that this thread takes next, if that is known, so that it can be prefetched.
using Following = FunctionRef<const BlockPlace*()>;

// One thread's way through the keys of a ForwardBlock.
class KeyLoop {
 public:
  virtual ~KeyLoop() = default;

  // The block has moved, and its queries are packed.
  virtual void start() = 0;
  // Sums the segment that `keys` lies in, and leaves `keys` on the next tile that the block sees.
  virtual void attend_segment(TileKeys& keys, Following following) = 0;
  // Of prefill alone.
  virtual void write_weights(Runner&) {}
};

// One thread's backward pass over a block.
class GradientLoop {
 public:
  virtual ~GradientLoop() = default;

  // `take_turn(tile)` returns once this block may add to that tile, or false to give up.
  // `pass(tile)` is told that the block has done with all earlier tiles.
  virtual void run(const BlockPlace& place, FunctionRef<bool(Index)> take_turn,
                   FunctionRef<void(Index)> pass, Following following) = 0;
};

// Whether a pass serves a call must not depend on its threads, nor on other sequences in its batch.
template <class T>
struct ForwardPass {
  bool (*serves)(const Call&, const BlockPlace&) = nullptr;
  std::unique_ptr<KeyLoop> (*make)(ForwardBlock<T>&) = nullptr;
};

struct BackwardPass {
  bool (*serves)(const Call&) = nullptr;
  std::unique_ptr<GradientLoop> (*make)(const Call&, const Gradients&, const ExpiryIndex&,
                                        int panels) = nullptr;
};

// T is the type of its sums. It may lack any of the passes.
template <class T>
struct Product {
  const char* name;
  const ForwardPass<T>*decode, *prefill;
  const BackwardPass* backward;
};

// The first that serves a block takes it, and the last serves all.
template <class T>
std::span<const Product<T>* const> products();
template <>
std::span<const Product<float>* const> products();
template <>
std::span<const Product<double>* const> products();

// Its place among the products of all types.
template <class T>
int place_in_table(int index) {
  return index + (std::is_same_v<T, float> ? 0 : static_cast<int>(products<float>().size()));
}

}  // namespace attention::ISA
