// Prefill and backward in the type of the sums, to which K and V are widened.
#pragma once

#include "tiles/score_tile.hpp"

namespace attention::ISA {

template <class T>
class FloatProduct {
 public:
  using Sum = T;
  static constexpr int kSpeed = 1, kExpTerms = 0;

  static bool serves(const Call&, const BlockPlace&) { return true; }

  FloatProduct(const Call& call, int panels) : call_(call), tile_(call), queries_(panels) {}

  void take_queries(int index, const Panel<T>&, const T* queries) { queries_[index] = queries; }

  void load_tile(const BlockPlace& place, TileKeys keys) { tile_.move_to(place, keys); }

  void score(ScoreTile<T>& scores, int index, TilePrefetch& prefetch) {
    const int begin = scores.keys().begin;
    set_to_dots(scores, begin, scores.ranges(), call_.dim(), tile_.keys().by_key(begin),
                queries_[index], prefetch);
    if (const T* scales = tile_.keys().scales()) {
      scores.scale_by_key(scales);
      add_centres(scores, scores.cells, index);
    }
  }

  // Adds q . centre to the `cells` of centred keys.
  NOINLINE void add_centres(const ScoreTile<T>& scores, T* cells, int index) {
    const TileKeys keys = scores.keys();
    for (int begin = keys.begin, end; begin < keys.end; begin = end) {
      end = std::min(keys.end, (begin / kBlockKeys + 1) * kBlockKeys);
      const Centre<T>& centre = tile_.centre_for(begin);
      for (int lane = 0; lane < scores.panel().lanes(); lane += kLanes<T>) {
        const Vec<T> terms[] = {Vec<T>{}, centre.template dot<kPanel<T>>(queries_[index] + lane)};
        for (int key = begin; key < end; ++key) {
          T* const cell = cells + key * kPanel<T> + lane;
          store(cell, load(cell) + terms[centre.centred()[key % kBlockKeys] != 0]);
        }
      }
    }
  }

  void add_values(ScoreTile<T>& weights, T* sums, const T* rescale, TilePrefetch& prefetch) {
    if (const T* scales = tile_.values().scales()) weights.scale_by_key(scales);
    const bool nan_safe = weights.hides_any() && !tile_.values().are_finite();
    if (nan_safe) weights.hide(weights.cells, kHiddenWeight<T>);
    add_weighed(weights, weights, tile_.values(), call_.value_dim(), nan_safe,
                PanelResult<T, Into::rescale>{sums, {}, rescale}, prefetch);
  }

  KeyTile<T>& tile() { return tile_; }

 protected:
  // Sets `cells` from key `begin` on to the dot products of `rows` with a panel's.
  static void set_to_dots(Tile<T>& cells, int begin, const VectorRanges& ranges, int dim,
                          typename TileRows<T>::ByKey rows, const T* panel,
                          TilePrefetch& prefetch) {
    for (int first = 0; first < dim; first += kDimRun, rows.data += kDimRun) {
      const auto into = [&](auto result) {
        multiply_by_key(ranges, std::min(dim - first, kDimRun), rows,
                        PanelVectors<T>{panel + first * kPanel<T>}, result, prefetch);
      };
      first ? into(PanelResult<T, Into::add>{cells.at(begin)})
            : into(PanelResult<T, Into::overwrite>{cells.at(begin)});
    }
  }

  // Adds the `rows` of the keys that `at` is at, under `weights`, to a panel's sums. Where
  // `nan_safe`, hidden pairs must hold kHiddenWeight.
  template <class Target>
  static void add_weighed(const ScoreTile<T>& at, Tile<T>& weights, const TileRows<T>& rows,
                          int columns, bool nan_safe, Target sums, TilePrefetch& prefetch) {
    const auto scalars = rows.by_column(at.keys().begin);
    const auto vectors = weights.vectors(at.keys().begin);
    if (!nan_safe)
      return multiply_over_keys(at.ranges(), columns, scalars, vectors, sums, prefetch);
    multiply<Skip::hidden_vectors>({columns, at.panel().vectors, at.keys().count()}, scalars,
                                   vectors, sums, prefetch);
  }

  const Call& call_;
  KeyTile<T> tile_;

 private:
  Buffer<const T*> queries_;
};

template <class T>
class FloatGradientProduct : public FloatProduct<T> {
  using FloatProduct<T>::call_, FloatProduct<T>::tile_;

 public:
  static bool serves(const Call&) { return true; }

  FloatGradientProduct(const Call& call, int panels)
      : FloatProduct<T>(call, panels),
        key_stride_(packed_stride<T>(call.dim())),
        value_stride_(packed_stride<T>(call.value_dim())),
        query_rows_(panels * kPanel<T> * key_stride_),
        grad_out_rows_(panels * kPanel<T> * value_stride_),
        panels_(panels) {}

  void take_grad_out(int index, const Panel<T>& panel, const Rows& rows, const T* grad_out) {
    Known& known = panels_[index];
    known = {query_rows_ + index * kPanel<T> * key_stride_,
             grad_out_rows_ + index * kPanel<T> * value_stride_, grad_out, true};
    known.finite &= pack_rows(PanelRows<T>(panel, call_.q).whole(), known.query_rows, key_stride_);
    known.finite &= pack_rows(rows, known.grad_out_rows, value_stride_);
  }

  void find_grad_weights(const ScoreTile<T>& weights, Tile<T>& target, int index,
                         TilePrefetch& prefetch) {
    const int begin = weights.keys().begin;
    this->set_to_dots(target, begin, weights.ranges(), call_.value_dim(),
                      tile_.values().by_key(begin), panels_[index].grad_out, prefetch);
  }

  // [row][column], with the stride of dK's and dV's sums.
  PackedVectors<T> query_rows(int index) const { return {panels_[index].query_rows, key_stride_}; }
  PackedVectors<T> grad_out_rows(int index) const {
    return {panels_[index].grad_out_rows, value_stride_};
  }

  void add_to_grad_v(ScoreTile<T>& weights, int index, T* sums, TilePrefetch& prefetch) {
    add_by_key(weights, weights, index, grad_out_rows(index), call_.value_dim(), sums, prefetch);
  }

  void add_to_grad_k(const ScoreTile<T>& at, Tile<T>& grad_scores, int index, T* sums,
                     TilePrefetch& prefetch) {
    add_by_key(at, grad_scores, index, query_rows(index), call_.dim(), sums, prefetch);
  }

  void add_to_grad_q(const ScoreTile<T>& at, Tile<T>& grad_scores, int index, T* sums,
                     TilePrefetch& prefetch) {
    this->add_weighed(at, grad_scores, tile_.keys(), call_.dim(), needs_nan_safety(at, index),
                      PanelResult<T, Into::add>{sums}, prefetch);
  }

 private:
  bool needs_nan_safety(const ScoreTile<T>& at, int index) {
    return at.hides_any() && !(tile_.keys().are_finite() && panels_[index].finite);
  }

  // sums[key] += the panel's `rows` under that key's `cells`
  void add_by_key(const ScoreTile<T>& at, Tile<T>& cells, int index, PackedVectors<T> rows,
                  int columns, T* sums, TilePrefetch& prefetch) {
    const bool nan_safe = needs_nan_safety(at, index);
    const int begin = at.keys().begin;
    at.ranges().for_each([&](int key, int count, int vector, int width) {
      const int lane = vector * kLanes<T>;
      const Extent extent{count, whole_vectors<T>(columns),
                          std::min(width * kLanes<T>, at.panel().rows - lane)};
      const auto scalars = cells.by_key(begin + key, lane);
      const PackedVectors<T> vectors{rows.data + lane * rows.stride, rows.stride};
      const Result<T, Into::add> result{sums + (begin + key) * rows.stride, rows.stride};
      nan_safe ? multiply<Skip::hidden_scalars>(extent, scalars, vectors, result, prefetch)
               : multiply(extent, scalars, vectors, result, prefetch);
    });
  }

  struct Known {
    T *query_rows, *grad_out_rows;  // [row][column]
    const T* grad_out;              // [column][lane]
    bool finite;                    // whether q and dO are
  };

  int key_stride_, value_stride_;
  Buffer<T> query_rows_, grad_out_rows_;
  Buffer<Known> panels_;
};

}  // namespace attention::ISA
