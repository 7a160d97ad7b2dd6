// Moves tokens into the blocks of a cache, and out of them again.

#include "kernel/passes.hpp"
#include "runtime/scheduler.hpp"
#include "sources/key_blocks.hpp"
#include "sources/key_runs.hpp"
#include "sources/quantise.hpp"

namespace attention::ISA {
namespace {

constexpr Index kElementsPerThread = 1 << 16;  // fewer would not repay waking one
constexpr int kGroup = kLanes<float>;

// Keys [begin, begin + rows.count) of a block, and the caller's rows for them.
struct Piece {
  const BlockFormat& format;
  char* block;
  int begin;
  Rows rows;
};

// Floats keep their bits, since the caller's have the block's type.
template <bool ToBlock>
void copy_floats(const Piece& piece) {
  with_element(piece.format.type(), [&]<class Element>(Element) {
    const Index step = piece.format.of_keys() ? kBlockKeys * sizeof(Element) : sizeof(Element);
    const Index stride = piece.rows.stride();
    for (int key = 0; key < piece.rows.count; ++key) {
      char *ours = piece.format.find(piece.block, piece.begin + key, 0).byte,
           *theirs = piece.rows.starts[key];
      for (int left = piece.rows.columns; left > 0; --left, ours += step, theirs += stride) {
        std::memcpy(ToBlock ? ours : theirs, ToBlock ? theirs : ours, sizeof(Element));
      }
    }
  });
}

void store_piece(const Piece& piece, float* cells) {
  const BlockFormat format = piece.format;
  if (is_float(format.type())) return copy_floats<true>(piece);
  pack_transposed<kGroup>(piece.rows, cells);
  rotate<kGroup>(cells, format.dim());
  const Shorts<float> scales = quantise<kGroup>(cells, format.dim(), format.type());
  std::memcpy(format.scales(piece.block) + 2 * piece.begin, &scales, 2 * piece.rows.count);
  for (int key = 0; key < piece.rows.count; ++key) {
    for (int column = 0; column < format.dim(); ++column) {
      const auto [byte, high] = format.find(piece.block, piece.begin + key, column);
      int value = static_cast<int>(cells[column * kGroup + key]);
      if (format.type() == Type::int4)
        value = high ? value * 16 | (*byte & 15) : (value & 15) | (*byte & 0xf0);
      *byte = static_cast<char>(value);
    }
  }
}

void fetch_piece(const Piece& piece, float* cells) {
  const BlockFormat format = piece.format;
  if (is_float(format.type())) return copy_floats<false>(piece);
  float scales[kBlockKeys];
  format.unpack_scales(piece.block, scales);
  fill(cells, padded<float>(format.dim()) * kGroup, 0.0f);
  for (int key = 0; key < piece.rows.count; ++key) {
    for (int column = 0; column < format.dim(); ++column) {
      const auto [byte, high] = format.find(piece.block, piece.begin + key, column);
      int value = static_cast<std::int8_t>(*byte);
      if (format.type() == Type::int4)
        value = static_cast<std::int8_t>(high ? value : value * 16) >> 4;
      cells[column * kGroup + key] = static_cast<float>(value) * scales[piece.begin + key];
    }
  }
  rotate<kGroup>(cells, format.dim(), true);
  unpack_transposed<kGroup>(cells, piece.rows, [](Vec<float> x, int) INLINE_LAMBDA { return x; });
}

}  // namespace

// A task is the K or the V of one head of one sequence.
void transfer(const Call& call, const Tokens& tokens, bool stores, const Scheduler& scheduler) {
  const auto move = stores ? store_piece : fetch_piece;
  const Index tasks = 2 * call.sequences() * call.kv_heads();
  const Index each = padded<float>(std::max(call.source.k.dim(), call.source.v.dim())) * kGroup;
  const auto& shape = tokens.k.shape;
  const int threads = scheduler.threads_for(
      std::min(tasks, shape[0] * shape[1] * shape[2] * shape[3] / kElementsPerThread));
  Arena arena;
  const Buffer<float> scratch(threads * each);
  scheduler.run(threads, tasks, [&](Runner& runner, Index task) {
    const bool of_keys = task % 2 == 0;
    const Index sequence = task / 2 / call.kv_heads(), head = task / 2 % call.kv_heads();
    const Tensor& theirs = of_keys ? tokens.k : tokens.v;
    const BlockFormat format(of_keys ? call.source.k : call.source.v, of_keys);
    const Index batch = call.batch_row(sequence);
    const Index first = tokens.first_keys(sequence, 0), end = first + call.queries(sequence);
    for (TileKeys keys{first / kKeyTile}; keys.first_key() < end; ++keys.tile) {
      if (keys.first_key() > first && runner.should_stop()) return;
      keys.begin = keys.relative(first), keys.end = keys.relative(end);
      for_each_run<kGroup>(call, {sequence, head, 0, 0}, keys, [&](KeyRun run) {
        const Index token = call.first_query(sequence) + keys.first_key() + run.begin - first;
        char* starts[kGroup];
        for (int i = 0; i < kGroup; ++i)
          starts[i] = theirs.at(batch, head, token + std::min(i, run.count - 1));
        move({format,
              of_keys ? run.k : run.v,
              run.begin % kBlockKeys,
              {starts, run.count, theirs, format.dim()}},
             scratch + runner.thread() * each);
      });
    }
  });
}

}  // namespace attention::ISA
