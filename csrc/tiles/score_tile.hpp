// The scores of one panel against one key tile, and each step that changes them in place.
// Prefill, decode and backward share these, which is what keeps their bits equal.
#pragma once

#include "simd/math.hpp"
#include "tiles/interpreter.hpp"
#include "tiles/key_tile.hpp"

namespace attention::ISA {

// [key][lane], with room for a transposing move to overrun the last key.
template <class T>
struct alignas(kCacheLine) Tile {
  T cells[(kKeyTile + 2 * kLanes<T>)*kPanel<T>];

  Tile() {}  // NOLINT: left uninitialised
  T* at(int key, int lane = 0) { return cells + key * kPanel<T> + lane; }

  // From key `begin` on, as an operand of a product.
  PanelVectors<T> vectors(int begin) { return {at(begin)}; }
  Scalars<T, Fixed<kPanel<T>>, Fixed<1>> by_key(int begin, int lane) {
    return {at(begin, lane), {}, {}};
  }
  Scalars<T, Fixed<1>, Fixed<kPanel<T>>> by_lane(int begin) { return {at(begin), {}, {}}; }
};

// A running maximum starts here, not at -inf, so that a row without keys needs no special case.
template <class T>
constexpr T kNoScore = std::numeric_limits<T>::lowest();

// Lane by lane, over whole batches of vectors that lie `Stride` apart.
template <int Stride, class T>
INLINE Vec<T> column_max(const T* first, const T* end, Vec<T> so_far) {
  Batch<T> maxima = {so_far, so_far, so_far, so_far};
  for (; first < end; first += kBatch * Stride) {
    UNROLL for (int i = 0; i < kBatch; ++i) {
      maxima[i] = max(maxima[i], load(first + i * Stride));
    }
  }
  return max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3]));
}

template <class T>
class ScoreTile : public Tile<T> {
 public:
  using Tile<T>::at;

  explicit ScoreTile(const Call& call) : call_(call) {
    if (call.score_program) interpreter.emplace(*call.score_program);
  }

  void move_to(const Panel<T>& panel, TileKeys keys) {
    panel_ = &panel;
    keys_ = keys;
    ranges_ = panel.ranges_in(keys);
  }

  // Until the next move, products leave out the other vectors.
  void keep_vectors(int first, int end) {
    ranges_ = {end - first, {}, first};
    std::fill_n(ranges_.edges + ranges_.vectors, ranges_.vectors, keys_.count());
  }

  const Panel<T>& panel() const { return *panel_; }
  TileKeys keys() const { return keys_; }
  // The cells outside them hold anything until `adjust` hides them.
  const VectorRanges& ranges() const { return ranges_; }

  bool hides_any() const { return call_.bias || interpreter || panel_->visible.is_partial(keys_); }

  bool adjusts_any() const { return call_.softcap || call_.alibi || hides_any(); }

  NOINLINE void scale_by_key(const T* scales) {
    const TileKeys keys = keys_;
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      for (int key = keys.begin; key < keys.end; ++key)
        store(at(key, lane), load(at(key, lane)) * scales[key]);
    }
  }

  // Softcap, ALiBi, bias, the score program and the mask. `saved`, if given, gets what backward
  // needs: the softcap's derivative, or the scores that the program took.
  void adjust(Tile<T>* saved = nullptr) {
    if (call_.softcap) apply_softcap(saved);
    if (call_.alibi && !call_.slopes_scale_bias) apply_alibi();
    if (call_.bias) add_bias();
    if (interpreter) run_program(saved);
    hide_masked(this->cells, -kInfinity<T>);
  }

  // `hide` needs it, since a bias of -inf hides. `adjust` loads it.
  void load_bias() {
    pack_transposed<kPanel<T>>(PanelRows<T>(*panel_, call_.bias).keys(keys_),
                               bias_.at(keys_.begin));
  }

  // Sets those of `cells`, [key][lane], whose pair is hidden. A score program hides with -inf, of
  // which only a weight of 0 is left by now.
  NOINLINE void hide(T* cells, T value) {
    hide_masked(cells, value);
    for (int key = keys_.begin; interpreter && key < keys_.end; ++key) {
      for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
        T* const cell = cells + key * kPanel<T> + lane;
        store(cell, load(at(key, lane)) == 0 ? splat(value) : load(cell));
      }
    }
  }

  // Likewise, by the mask and the bias alone.
  NOINLINE void hide_masked(T* cells, T value) {
    if (!call_.bias && !panel_->visible.is_partial(keys_)) return;
    const Panel<T>& panel = *panel_;
    const TileKeys keys = keys_;
    const auto hide_where = [&](TileKeys some, int lane, auto is_hidden) INLINE_LAMBDA {
      for (int key = some.begin; key < some.end; ++key) {
        T* const cell = cells + key * kPanel<T> + lane;
        store(cell, is_hidden(key) ? splat(value) : load(cell));
      }
    };
    const TileKeys early = panel.visible.before_a_start(keys),
                   late = panel.visible.past_a_stop(keys);
    for (int lane = 0; lane < panel.lanes(); lane += kLanes<T>) {
      if (!early.empty()) {
        const Vec<T> start = counted_from(keys.first_key(), panel.start + lane);
        hide_where(early, lane, [&](int key) INLINE_LAMBDA { return splat(T(key)) < start; });
      }
      if (!late.empty()) {
        const Vec<T> stop = counted_from(keys.first_key(), panel.stop + lane);
        hide_where(late, lane, [&](int key) INLINE_LAMBDA { return splat(T(key)) >= stop; });
      }
      if (panel.visible.any_expired(keys)) {
        const Vec<T> query = counted_from(panel.query[0], panel.query + lane);
        hide_where(keys, lane, [&](int key) INLINE_LAMBDA {
          const Index expiry = call_.bounds.expiry.integer(panel.batch, keys.first_key() + key);
          return query >= splat(T(expiry - panel.query[0]));
        });
      }
      if (call_.bias) {
        hide_where(keys, lane, [&](int key) INLINE_LAMBDA {
          return load(bias_.at(key, lane)) == -kInfinity<T>;
        });
      }
    }
    if (panel.visible.bits()) hide_clear_bits(cells, value);
  }

  // Turns scores into exp(score - row_max) and brings the running maximum and sum up to date.
  // `rescale` gets the factor by which earlier sums have shrunk. Decode has a twin of this in
  // score_rows.hpp, which must sum in the same order.
  template <int ExpTerms>
  NOINLINE void update_softmax(T* row_max, T* row_sum, T* rescale) {
    const TileKeys keys = pad_to_batches(-kInfinity<T>);
    Vec<T> maxima[kTileVectors];
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      maxima[lane / kLanes<T>] =
          column_max<kPanel<T>>(at(keys.begin, lane), at(keys.end, lane), load(row_max + lane));
    }
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      const Vec<T> new_max = maxima[lane / kLanes<T>];
      const Vec<T> factor = exp<T>(load(row_max + lane) - new_max);
      store(row_max + lane, new_max);
      store(rescale + lane, factor);
      Vec<T> sum = {};
      for_each_batch(keys, lane, [&](int, Batch<T>& x) INLINE_LAMBDA {
        rough_exp_in_place<ExpTerms, T>(x, new_max);
        sum += sum_of(x);
      });
      store(row_sum + lane, fma(load(row_sum + lane), load(rescale + lane), sum));
    }
  }

  // Turns scores into final weights, given each row's maximum and one over its sum.
  template <int ExpTerms = 0>
  NOINLINE void normalise(const T* row_max, const T* inverse_sum) {
    const TileKeys keys = pad_to_batches(-kInfinity<T>);
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      const Vec<T> shift = load(row_max + lane), factor = load(inverse_sum + lane);
      for_each_batch(keys, lane, [&](int, Batch<T>& x) INLINE_LAMBDA {
        rough_exp_in_place<ExpTerms, T>(x, shift);
        UNROLL for (int i = 0; i < kBatch; ++i) x[i] *= factor;
      });
    }
  }

  DropoutDraws<T> dropout_draws(int lane) const {
    return {panel_->dropout_start + lane, panel_->dropout_salt + lane, call_.dropout};
  }

  // Zeroes the dropped weights. The others are scaled up once, at the end of the row.
  NOINLINE void apply_dropout() {
    const TileKeys keys = keys_;
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      const DropoutDraws<T> draws = dropout_draws(lane);
      for (int key = keys.begin; key < keys.end; ++key) {
        const Bits<T> survivors = draws.survivors(keys.first_key() + key);
        store(at(key, lane), (Vec<T>)((Bits<T>)load(at(key, lane)) & survivors));
      }
    }
  }

  std::optional<Interpreter<T>> interpreter;  // if the call has a score program

 private:
  NOINLINE void run_program(Tile<T>* saved) {
    const ScoreProgram& program = *call_.score_program;
    const int begin = keys_.begin, end = keys_.end;
    if (saved) std::copy(at(begin), at(end), saved->at(begin));
    T* const failures = bias_.cells;  // such a call has no bias
    interpreter->run(program.forward, *panel_, keys_, {this->cells, failures, this->cells});
    if (!program.may_fail) return;
    hide_masked(failures, 0);
    Bits<T> found = {};
    for (int key = begin; key < end; ++key) {
      for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>)
        found |= (Bits<T>)load(bias_.at(key, lane));
    }
    if (any<T>(found)) program.has_failed = true;
  }

  // Indices near `origin`, the only ones that a comparison can turn on, are exact in T.
  static INLINE Vec<T> counted_from(Index origin, const Index* indices) {
    T lanes[kLanes<T>];
    UNROLL for (int i = 0; i < kLanes<T>; ++i) lanes[i] = static_cast<T>(indices[i] - origin);
    return load(lanes);
  }

  // Each lane holds a word of its query's bits, as wide as a score.
  NOINLINE void hide_clear_bits(T* cells, T value) const {
    using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    constexpr int kWordKeys = 8 * sizeof(Word);
    const Panel<T>& panel = *panel_;
    const TileKeys keys = panel.visible.with_a_clear_bit(keys_);
    for (int lane = 0; lane < panel.lanes() && !keys.empty(); lane += kLanes<T>) {
      Word words[kKeyTile / kWordKeys][kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i) {
        const char* row =
            panel.visible.bits().row(panel.head[lane + i], panel.query[lane + i], keys.tile);
        UNROLL for (int word = 0; word < kKeyTile / kWordKeys; ++word) {
          words[word][i] = read_bytes<Word>(row + word * sizeof(Word));
        }
      }
      for (int key = keys.begin; key < keys.end;) {
        Bits<T> rest = read_bytes<Bits<T>>(words[key / kWordKeys]) >> (key % kWordKeys);
        const int end = std::min(keys.end, (key / kWordKeys + 1) * kWordKeys);
        for (; key < end; ++key, rest >>= 1) {
          T* const cell = cells + key * kPanel<T> + lane;
          store(cell, (rest & 1) == 0 ? splat(value) : load(cell));
        }
      }
    }
  }

  // Widens the keys to whole batches, which start at fixed indices as every sum must.
  TileKeys pad_to_batches(T value) {
    const TileKeys wide{keys_.tile, keys_.begin / kBatch * kBatch,
                        (keys_.end + kBatch - 1) / kBatch * kBatch};
    fill(at(wide.begin), (keys_.begin - wide.begin) * kPanel<T>, value);
    fill(at(keys_.end), (wide.end - keys_.end) * kPanel<T>, value);
    return wide;
  }

  template <class Change>
  INLINE void for_each_batch(TileKeys keys, int lane, Change change) {
    for (int key = keys.begin; key < keys.end; key += kBatch) {
      T* const first = at(key, lane);
      Batch<T> x;
      UNROLL for (int i = 0; i < kBatch; ++i) x[i] = load(first + i * kPanel<T>);
      change(key, x);
      UNROLL for (int i = 0; i < kBatch; ++i) store(first + i * kPanel<T>, x[i]);
    }
  }

  NOINLINE void apply_softcap(Tile<T>* slopes) {
    // Past these, a cap is as good as none or as zero, and its reciprocal would leave T's range.
    const T cap = static_cast<T>(std::clamp(call_.softcap, 1e-30, sizeof(T) == 4 ? 1e30 : 1e290));
    const TileKeys keys = pad_to_batches(0);
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      for_each_batch(keys, lane, [&](int key, Batch<T>& x) INLINE_LAMBDA {
        tanh_in_place<T>(x, cap);
        if (slopes) {
          UNROLL for (int i = 0; i < kBatch; ++i)
              store(slopes->at(key + i, lane), fma(-x[i], x[i], splat(T(1))));
        }
        UNROLL for (int i = 0; i < kBatch; ++i) x[i] *= cap;
      });
    }
  }

  NOINLINE void apply_alibi() {
    static constexpr auto kOffsets = [] {
      std::array<T, kKeyTile> offsets{};
      for (int key = 0; key < kKeyTile; ++key) offsets[key] = static_cast<T>(key);
      return offsets;
    }();
    const TileKeys keys = keys_;
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      const Vec<T> position = counted_from(keys.first_key(), panel_->position + lane);
      const Vec<T> fall = -load(panel_->slope + lane);
      _Pragma("GCC unroll 4") for (int key = keys.begin; key < keys.end; ++key) {
        const Vec<T> distance = magnitude<T>(position - kOffsets[key]);
        store(at(key, lane), fma(fall, distance, load(at(key, lane))));
      }
    }
  }

  NOINLINE void add_bias() {
    const TileKeys keys = keys_;
    load_bias();
    for (int lane = 0; lane < panel_->lanes(); lane += kLanes<T>) {
      const Vec<T> factor = call_.slopes_scale_bias ? load(panel_->slope + lane) : splat(T(1));
      for (int key = keys.begin; key < keys.end; ++key) {
        store(at(key, lane), fma(factor, load(bias_.at(key, lane)), load(at(key, lane))));
      }
    }
  }

  const Call& call_;
  const Panel<T>* panel_ = nullptr;
  TileKeys keys_;
  VectorRanges ranges_;
  Tile<T> bias_;
};

}  // namespace attention::ISA
