// How our caches hold K and V: in blocks of 32 keys, each a matrix of elements that decode streams.
//
//   K   [column][key], so that keys lie across the lanes
//   V   [key][column]
//
// In int4, byte i of a row holds element i in its low half and element i + half in its high half.
// A quantised block ends with a bfloat16 scale for each key: the key, rotated, is its integers
// times its scale. _caches/blocks.py turns blocks into what files hold.
#pragma once

#include "simd/packing.hpp"

namespace attention {

constexpr int kBlockKeys = Stored::kBlockKeys;

class BlockFormat {
 public:
  BlockFormat(const Stored& stored, bool of_keys)
      : type_(stored.type),
        of_keys_(of_keys),
        rows_(of_keys ? stored.dim() : kBlockKeys),
        columns_(of_keys ? kBlockKeys : stored.dim()),
        stride_(ceil_div(columns_ * bits_of(type_), 8)) {}

  Type type() const { return type_; }
  int dim() const { return of_keys_ ? rows_ : columns_; }
  bool of_keys() const { return of_keys_; }
  Index bytes() const { return rows_ * stride_ + (is_quantised(type_) ? 2 * kBlockKeys : 0); }

  EvenRows rows(const char* block, int first, int count) const {
    return {block + first * stride_, stride_, count, columns_};
  }
  char* scales(char* block) const { return block + rows_ * stride_; }

  struct Place {
    char* byte;
    bool high;
  };
  Place find(char* block, int key, int column) const {
    const int row = of_keys_ ? column : key, index = of_keys_ ? key : column;
    if (type_ != Type::int4) return {block + row * stride_ + index * size_of(type_), false};
    const bool high = index >= stride_;
    return {block + row * stride_ + index - high * stride_, high};
  }

  // target[key * stride + column] for keys [begin, end) and perhaps their neighbours in the block,
  // padded with zeros to whole vectors, and without the scales.
  template <class T>
  NOINLINE void unpack(const char* block, int begin, int end, T* target, int stride) const {
    with_stored_element(type_, [&]<class Element>(Element) {
      if (!of_keys_) {
        for (int key = begin; key < end; ++key) {
          for (int column = 0; column < columns_; column += kLanes<T>) {
            store(target + key * stride + column,
                  vector_at<T, Element>(block + key * stride_, column));
          }
        }
        return;
      }
      for (int key = begin / kLanes<T> * kLanes<T>; key < end; key += kLanes<T>) {
        for (int column = 0; column < rows_; column += kLanes<T>) {
          Vec<T> square[kLanes<T>];
          UNROLL for (int i = 0; i < kLanes<T>; ++i) {
            const char* row = block + (column + i) * stride_;
            square[i] = column + i < rows_ ? whole_vector_at<T, Element>(row, key) : Vec<T>{};
          }
          transpose<T>(square);
          UNROLL for (int i = 0; i < kLanes<T>; ++i)
              store(target + (key + i) * stride + column, square[i]);
        }
      }
    });
  }

  template <class T>
  void unpack_scales(char* block, T* target) const {
    for (int key = 0; key < kBlockKeys; key += kLanes<T>) {
      store(target + key, load_as<T, BFloat>(scales(block) + 2 * key));
    }
  }

 private:
  template <class T, class Element>
  INLINE Vec<T> whole_vector_at(const char* row, int index) const {
    if constexpr (kBits<Element> == 4) {
      return index >= stride_ ? load_nibbles<T>(row + index - stride_, true)
                              : load_nibbles<T>(row + index, false);
    } else {
      return load_as<T, Element>(row + index * sizeof(Element));
    }
  }

  template <class T, class Element>
  INLINE Vec<T> vector_at(const char* row, int index) const {
    const Index end = kBits<Element> == 4 && index < stride_ ? stride_ : columns_;
    if (index + kLanes<T> <= end) return whole_vector_at<T, Element>(row, index);
    if constexpr (kBits<Element> == 4) {
      Vec<T> lanes = {};  // the scales follow the rows, so these loads stay within the block
      for (int i = 0; i < std::min(kLanes<T>, columns_ - index); ++i) {
        lanes[i] = whole_vector_at<T, Element>(row, index + i)[0];
      }
      return lanes;
    } else {
      return gather_as<T, Element>(row + index * sizeof(Element), sizeof(Element),
                                   columns_ - index);
    }
  }

  Type type_;
  bool of_keys_;
  int rows_, columns_;
  Index stride_;
};

}  // namespace attention
