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
  char* before;  // the block of the key before these, if there is one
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

// The integer in a block, without its scale.
int integer_at(const BlockFormat& format, char* block, int key, int column) {
  const auto [byte, high] = format.find(block, key, column);
  const int value = static_cast<std::int8_t>(*byte);
  return format.type() == Type::int4 ? static_cast<std::int8_t>(high ? value : value * 16) >> 4
                                     : value;
}

// Keys [begin, end) of a block as they are stored, rotated, to cells[column * kGroup + key -
// begin].
void read_rotated(const BlockFormat& format, char* block, int begin, int end, float* cells) {
  float scales[kBlockKeys];
  format.unpack_scales(block, scales);
  fill(cells, padded<float>(format.dim()) * kGroup, 0.0f);
  for (int key = begin; key < end; ++key) {
    const bool is_centred = format.has_centre() && format.centred(block)[key];
    for (int column = 0; column < format.dim(); ++column) {
      const float rest = static_cast<float>(integer_at(format, block, key, column)) * scales[key];
      cells[column * kGroup + key - begin] =
          is_centred ? format.centre_at(block, column) + rest : rest;
    }
  }
}

// A block's centre is the mean of the block before, as stored. So it is known when the block's
// first key comes, whatever the chunks and rollbacks. The mean leaves out keys that are not finite,
// and the first, which in a sequence's first block is unlike the others. That block's centre is its
// own first key. Nothing is fused, so every build stores the same bits.
void set_centre(const BlockFormat& format, char* block, char* before, const float* first_key,
                float* scratch) {
  const int dim = format.dim(), stride = padded<float>(dim);
  float *const centre = scratch, *const keys = scratch + stride;
  fill(centre, stride, 0.0f);
  for (int column = 0; column < dim && !before; ++column)
    centre[column] = first_key[column * kGroup];
  if (before) {
    float scales[kBlockKeys];
    format.unpack_scales(before, scales);
    format.unpack(before, 0, kBlockKeys, keys, stride);
    const auto counts = [&](int key) { return std::isfinite(scales[key]); };
    float count = 0, centred = 0;
    for (int key = 1; key < kBlockKeys; ++key)
      count += counts(key), centred += counts(key) && format.centred(before)[key];
    for (int column = 0; column < dim && count; column += kGroup) {
      Vec<float> mean =
          load_as<float, BFloat>(format.centre(before) + 2 * column) * (centred / count);
      for (int key = 1; key < kBlockKeys; ++key) {
        if (counts(key)) mean += load(keys + key * stride + column) * (scales[key] / count);
      }
      store(centre + column, mean);
    }
  }
  for (int column = 0; column < dim; column += kGroup) {
    const Vec<float> mean = load(centre + column);
    const Shorts<float> rounded = to_bfloat(magnitude<float>(mean) < 1e38f ? mean : Vec<float>{});
    std::memcpy(format.centre(block) + 2 * column, &rounded, 2 * std::min(kGroup, dim - column));
  }
}

// Rounds the keys less their centre too, and takes that for each key that it serves better.
void centre_where_better(const Piece& piece, float* cells, float* integers, Quantised& best) {
  const BlockFormat& format = piece.format;
  for (int column = 0; column < format.dim(); ++column)
    store(cells + column * kGroup,
          load(cells + column * kGroup) - format.centre_at(piece.block, column));
  const Quantised found = quantise<kGroup>(cells, cells, format.dim(), format.type());
  for (int key = 0; key < piece.rows.count; ++key) {
    const bool is_better = found.error[key] < best.error[key];
    format.centred(piece.block)[piece.begin + key] = is_better;
    if (!is_better) continue;
    best.scales[key] = found.scales[key];
    for (int column = 0; column < format.dim(); ++column)
      integers[column * kGroup + key] = cells[column * kGroup + key];
  }
}

void store_piece(const Piece& piece, float* cells) {
  const BlockFormat format = piece.format;
  if (is_float(format.type())) return copy_floats<true>(piece);
  float* const spare = cells + padded<float>(format.dim()) * kGroup;
  pack_transposed<kGroup>(piece.rows, cells);
  rotate<kGroup>(cells, format.dim());
  if (format.has_centre() && piece.begin == 0)
    set_centre(format, piece.block, piece.before, cells, spare);
  Quantised best = quantise<kGroup>(cells, spare, format.dim(), format.type());
  if (format.has_centre()) centre_where_better(piece, cells, spare, best);
  std::memcpy(format.scales(piece.block) + 2 * piece.begin, &best.scales, 2 * piece.rows.count);
  for (int key = 0; key < piece.rows.count; ++key) {
    for (int column = 0; column < format.dim(); ++column) {
      const auto [byte, high] = format.find(piece.block, piece.begin + key, column);
      int value = static_cast<int>(spare[column * kGroup + key]);
      if (format.type() == Type::int4)
        value = high ? value * 16 | (*byte & 15) : (value & 15) | (*byte & 0xf0);
      *byte = static_cast<char>(value);
    }
  }
}

void fetch_piece(const Piece& piece, float* cells) {
  const BlockFormat format = piece.format;
  if (is_float(format.type())) return copy_floats<false>(piece);
  read_rotated(format, piece.block, piece.begin, piece.begin + piece.rows.count, cells);
  rotate<kGroup>(cells, format.dim(), true);
  unpack_transposed<kGroup>(cells, piece.rows, [](Vec<float> x, int) INLINE_LAMBDA { return x; });
}

}  // namespace

// A task is the K or the V of one head of one sequence.
void transfer(const Call& call, const Tokens& tokens, bool stores, const Scheduler& scheduler) {
  const auto move = stores ? store_piece : fetch_piece;
  const Index tasks = 2 * call.sequences() * call.kv_heads();
  const Index each =
      padded<float>(std::max(call.source.k.dim(), call.source.v.dim())) * (kGroup + 1 + kBlockKeys);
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
        char* before = nullptr;
        if (const Index key = keys.first_key() + run.begin - 1; key >= 0) {
          const int index = key % kKeyTile;
          for_each_run(call, {sequence, head, 0, 0}, {key / kKeyTile, index, index + 1},
                       [&](KeyRun last) { before = last.k; });
        }
        move({format,
              of_keys ? run.k : run.v,
              before,
              run.begin % kBlockKeys,
              {starts, run.count, theirs, format.dim()}},
             scratch + runner.thread() * each);
      });
    }
  });
}

}  // namespace attention::ISA
