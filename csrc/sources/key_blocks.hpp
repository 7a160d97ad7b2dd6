// How our caches hold K and V: in blocks of 32 keys, each a matrix of elements that decode streams.
//
//   K   [column][key], so that keys lie across the lanes
//   V   [key][column]
//
// In int4, byte i of a row holds element i in its low half and element i + half in its high half.
// A quantised block goes on with a bfloat16 scale for each key: the row, rotated, is its integers
// times its scale. One of K ends with its centre, in bfloat16, and a byte for each key that says
// whether the centre is added to that (centres.hpp). _caches/blocks.py turns blocks into what files
// hold.
#pragma once

#include <bit>

#include "simd/packing.hpp"

namespace attention::ISA {

class BlockFormat {
 public:
  BlockFormat(const Stored& stored, bool of_keys)
      : type_(stored.type), of_keys_(of_keys), size_(stored, of_keys) {}

  Type type() const { return type_; }
  int dim() const { return of_keys_ ? size_.rows : size_.columns; }
  bool of_keys() const { return of_keys_; }
  Index bytes() const { return size_.bytes; }

  EvenRows rows(const char* block, int first, int count) const {
    return {block + first * size_.stride, size_.stride, count, size_.columns};
  }
  char* scales(char* block) const { return block + size_.matrix_bytes; }

  bool has_centre() const { return of_keys_ && is_quantised(type_); }
  char* centre(char* block) const { return scales(block) + 2 * kBlockKeys; }
  char* centred(char* block) const { return centre(block) + 2 * dim(); }
  float centre_at(char* block, int column) const {
    return std::bit_cast<float>(std::uint32_t{read_bytes<std::uint16_t>(centre(block) + 2 * column)}
                                << 16);
  }

  struct Place {
    char* byte;
    bool high;
  };
  Place find(char* block, int key, int column) const {
    const int row = of_keys_ ? column : key, index = of_keys_ ? key : column;
    if (type_ != Type::int4) return {block + row * size_.stride + index * size_of(type_), false};
    const bool high = index >= size_.stride;
    return {block + row * size_.stride + index - high * size_.stride, high};
  }

  // target[key * stride + column] for keys [begin, end) and perhaps their neighbours in the block,
  // padded with zeros to whole vectors, and without the scales.
  template <class T>
  NOINLINE void unpack(const char* block, int begin, int end, T* target, int stride) const {
    with_stored_element(type_, [&]<class Element>(Element) {
      if (!of_keys_) {
        for (int key = begin; key < end; ++key) {
          for (int column = 0; column < size_.columns; column += kLanes<T>) {
            store(target + key * stride + column,
                  vector_at<T, Element>(block + key * size_.stride, column));
          }
        }
        return;
      }
      for (int key = begin / kLanes<T> * kLanes<T>; key < end; key += kLanes<T>) {
        for (int column = 0; column < size_.rows; column += kLanes<T>) {
          Vec<T> square[kLanes<T>];
          UNROLL for (int i = 0; i < kLanes<T>; ++i) {
            const char* row = block + (column + i) * size_.stride;
            square[i] = column + i < size_.rows ? whole_vector_at<T, Element>(row, key) : Vec<T>{};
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
      return index >= size_.stride ? load_nibbles<T>(row + index - size_.stride, true)
                                   : load_nibbles<T>(row + index, false);
    } else {
      return load_as<T, Element>(row + index * sizeof(Element));
    }
  }

  template <class T, class Element>
  INLINE Vec<T> vector_at(const char* row, int index) const {
    const Index end = kBits<Element> == 4 && index < size_.stride ? size_.stride : size_.columns;
    if (index + kLanes<T> <= end) return whole_vector_at<T, Element>(row, index);
    if constexpr (kBits<Element> == 4) {
      Vec<T> lanes = {};  // the scales follow the rows, so these loads stay within the block
      for (int i = 0; i < std::min(kLanes<T>, size_.columns - index); ++i) {
        lanes[i] = whole_vector_at<T, Element>(row, index + i)[0];
      }
      return lanes;
    } else {
      return gather_as<T, Element>(row + index * sizeof(Element), sizeof(Element),
                                   size_.columns - index);
    }
  }

  Type type_;
  bool of_keys_;
  BlockSize size_;
};

}  // namespace attention::ISA
