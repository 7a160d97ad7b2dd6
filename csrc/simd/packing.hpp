// Moves rows between the caller's arrays, of any type and strides, and scratch memory.
#pragma once

#include "runtime/scratch.hpp"
#include "simd/elements.hpp"

namespace attention::ISA {

// Some rows of a tensor, wherever each lies. A transposing move reads whole vectors of rows, so
// `starts` repeats its last entry up to a multiple of the lanes.
struct Rows {
  char* const* starts;
  int count;
  const Tensor& tensor;
  int columns;
  Index first_column = 0;

  Index stride() const { return tensor.strides[3]; }
  // How many columns can be read a whole vector at a time.
  template <class T>
  int vector_columns() const {
    return stride() == size_of(tensor.type) ? columns / kLanes<T> * kLanes<T> : 0;
  }
};

// Rows of `columns` elements that start `stride` bytes apart. Decode passes it by reference: a copy
// to the stack reads back what has just been stored, and stalls.
struct EvenRows {
  const char* first;
  Index stride;
  int count, columns;
};

// Rows a power of two apart would compete for a few cache sets.
template <class T>
constexpr int packed_stride(int columns) {
  constexpr int line = kCacheLine / sizeof(T);
  return (static_cast<int>(ceil_div(columns, line)) | 1) * line;
}

// As `pack_rows`, from ggml's types. Each product is exact.
template <class T>
NOINLINE bool pack_groups(const Rows& rows, T* target, int stride) {
  const Type type = rows.tensor.type;
  Bits<T> not_finite = {};
  for (int row = 0; row < rows.count; ++row, target += stride) {
    const char* group = rows.starts[row];
    for (int column = 0; column < rows.columns;
         column += kGroupColumns, group += group_bytes(type)) {
      const Shorts<T> half = Shorts<T>{} + read_bytes<std::uint16_t>(group);
      const Vec<T> scale = __builtin_convertvector(from_half<T>(half), Vec<T>);
      not_finite |= (Bits<T>)(scale - scale);
      const char* const bytes = group + kGroupScaleBytes;
      UNROLL for (int i = 0; i < kGroupColumns; i += kLanes<T>) {
        const auto integers = type == Type::q8_0
                                  ? load_bytes<T>(bytes + i)
                                  : (load_bytes<T>(bytes + i % 16) >> (i / 16 * 4) & 15) - 8;
        store(target + column + i, __builtin_convertvector(integers, Vec<T>) * scale);
      }
    }
  }
  return !any<T>(not_finite);
}

// target[row * stride + column], padded with zeros to whole vectors. Tells if all is finite.
template <class T>
NOINLINE bool pack_rows(const Rows& rows, T* target, int stride) {
  if (is_grouped(rows.tensor.type)) return pack_groups(rows, target, stride);
  return with_element(rows.tensor.type, [&]<class Element>(Element) {
    const int vector_columns = rows.vector_columns<T>();
    Bits<T> not_finite = {};
    for (int row = 0; row < rows.count; ++row, target += stride) {
      const char* source = rows.starts[row];
      const auto put = [&](int column, Vec<T> value) INLINE_LAMBDA {
        not_finite |= (Bits<T>)(value - value);
        store(target + column, value);
      };
      int column = 0;
      for (; column < vector_columns; column += kLanes<T>) {
        put(column, load_as<T, Element>(source + column * sizeof(Element)));
      }
      for (; column < rows.columns; column += kLanes<T>) {
        put(column, gather_as<T, Element>(source + column * rows.stride(), rows.stride(),
                                          rows.columns - column));
      }
    }
    return !any<T>(not_finite);
  });
}

// target[column * Stride + row] times `factor`, with rows and columns padded to whole vectors.
template <int Stride, class T>
NOINLINE void pack_transposed(const Rows& rows, T* target, T factor = 1) {
  with_element(rows.tensor.type, [&]<class Element>(Element) {
    const int vector_columns = rows.vector_columns<T>();
    for (int first = 0; first < rows.count; first += kLanes<T>) {
      const char* sources[kLanes<T>];
      UNROLL for (int i = 0; i < kLanes<T>; ++i) {
        sources[i] = rows.starts[first + i] + rows.first_column * rows.stride();
      }
      const auto move_square = [&](Index column, auto read) INLINE_LAMBDA {
        Vec<T> square[kLanes<T>];
        UNROLL for (int i = 0; i < kLanes<T>; ++i) square[i] = read(sources[i]) * factor;
        transpose<T>(square);
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          store(target + (column + i) * Stride + first, square[i]);
        }
      };
      int column = 0;
      for (; column < vector_columns; column += kLanes<T>) {
        move_square(column, [&](const char* source) INLINE_LAMBDA {
          return load_as<T, Element>(source + column * sizeof(Element));
        });
      }
      for (; column < rows.columns; column += kLanes<T>) {
        move_square(column, [&](const char* source) INLINE_LAMBDA {
          return gather_as<T, Element>(source + column * rows.stride(), rows.stride(),
                                       rows.columns - column);
        });
      }
    }
  });
}

// Writes finish(source[column... * Stride + row], row) to rows that are contiguous and of q's type.
template <int Stride, class T, class Finish>
NOINLINE void unpack_transposed(const T* source, const Rows& rows, Finish finish) {
  // Everything is copied, or each store would have the compiler load it again.
  const auto unpack = [=]<class Element>(Element) INLINE_LAMBDA {
    for (int first = 0; first < rows.count; first += kLanes<T>) {
      const int count = std::min(rows.count - first, kLanes<T>);
      char* const* const targets = rows.starts + first;
      for (int column = 0; column < rows.columns; column += kLanes<T>) {
        Vec<T> square[kLanes<T>];
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          square[i] = load(source + (column + i) * Stride + first);
        }
        transpose<T>(square);
        const auto write = [&](char* target, int i) INLINE_LAMBDA {
          // Adding 0 turns -0, whose sign a hidden value could have set, into 0.
          store_as<T, Element>(target, finish(square[i], first + i) + T(0));
        };
        const Index offset = (rows.first_column + column) * sizeof(Element);
        if (column + kLanes<T> <= rows.columns) {
          UNROLL for (int i = 0; i < kLanes<T>; ++i) {
            if (i < count) write(targets[i] + offset, i);
          }
          continue;
        }
        char edge[kLanes<T>][kLanes<T> * sizeof(Element)];
        UNROLL for (int i = 0; i < kLanes<T>; ++i) {
          if (i < count) write(edge[i], i);
        }
        const std::size_t bytes = std::min(rows.columns - column, kLanes<T>) * sizeof(Element);
        for (int i = 0; i < count; ++i) std::memcpy(targets[i] + offset, edge[i], bytes);
      }
    }
  };
  if constexpr (std::is_same_v<T, float>) {
    if (rows.tensor.type == Type::float16) return unpack(Half());
    if (rows.tensor.type == Type::bfloat16) return unpack(BFloat());
  }
  unpack(T());
}

}  // namespace attention::ISA
