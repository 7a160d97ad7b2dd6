// Finds decode's two products for a type of element and up to a vector's worth of rows.
#pragma once

#include "tiles/key_product.hpp"
#include "tiles/row_product.hpp"

namespace attention {

template <class T>
struct DecodeProducts {
  decltype(&KeyProduct<T, T, 1>::score) score = nullptr;
  decltype(&RowProduct<T, T, 1>::multiply) multiply = nullptr;

  // Whether a type is worth code of its own.
  static constexpr bool serve(Type type) { return (sizeof(T) == 8) == (type == Type::float64); }

  // Each count of rows is code of its own, so past 8 there are only a few. Spare rows go unused.
  static constexpr int rows_to_multiply(int rows) { return rows <= 8 ? rows : (rows + 3) / 4 * 4; }
  static constexpr int rows_to_score(int rows) {
    return rows_to_multiply(rows + (goes_in_pairs<T>(rows) ? rows % 2 : 0));
  }

  template <class Element>
  static DecodeProducts of(int rows) {
    DecodeProducts found;
    if constexpr ((sizeof(T) == 8) == (sizeof(Element) == 8)) {
      with_constant<kLanes<T>>(rows, [&](auto count) {
        found.multiply = RowProduct<T, Element, rows_to_multiply(count.value)>::multiply;
        if constexpr (kBits<Element> > 8)  // integers lie only in blocks
          found.score = KeyProduct<T, Element, rows_to_score(count.value)>::score;
      });
    }
    return found;
  }

  static DecodeProducts of(Type type, int rows) {
    return with_stored_element(type, [&]<class Element>(Element) { return of<Element>(rows); });
  }
};

}  // namespace attention
