// Refuses an argument, in words that say what it is and what was expected.
#pragma once

#include <cmath>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "call.hpp"

namespace attention {

[[noreturn]] NOINLINE inline void refuse(const char* name, std::string_view fault) {
  throw std::invalid_argument(std::string(name).append(" ").append(fault));
}

INLINE void require(bool holds, const char* name, const char* fault) {
  if (!holds) refuse(name, fault);
}

[[noreturn]] NOINLINE inline void refuse_number(Index value, Index least, Index most,
                                                const char* name) {
  refuse(name, "is " + std::to_string(value) + "; expected " + std::to_string(least) + " to " +
                   std::to_string(most));
}

INLINE Index within(Index value, Index least, Index most, const char* name) {
  if (value < least || value > most) refuse_number(value, least, most, name);
  return value;
}

// A struct that begins with its size, and that another release's header may have declared.
template <class Struct>
const Struct& read_struct(const Struct* given, const char* name) {
  constexpr std::size_t kMostBytes = 1 << 14;
  require(given, name, "is NULL");
  // No struct has grown yet. One that does must take its first size too, and zeros for the rest.
  require(sizeof(Struct) <= given->size && given->size <= kMostBytes, name,
          "has a wrong size field; expected the sizeof of its struct");
  const char* bytes = reinterpret_cast<const char*>(given);
  require(std::all_of(bytes + sizeof(Struct), bytes + given->size, [](char byte) { return !byte; }),
          name, "sets a field of a later release; expected a later library");
  return *given;
}

constexpr bool kOptional = true;

// One of the caller's arrays. If it is optional and absent, it passes every test.
class Expect {
 public:
  using Lengths = std::initializer_list<Index>;
  static constexpr Index kAny = -1;

  INLINE Expect(const ca_array& array, const char* name, bool optional = false) : name_(name) {
    if (array.type == CA_ABSENT) {
      require(optional && !array.data, name, array.data ? "has no type" : "is missing");
    } else {
      read(array);
    }
  }

  operator const Tensor&() const { return tensor_; }

  const Expect& of(Type type) const { return typed(tensor_.type == type, name_of(type)); }
  const Expect& of_floats() const { return typed(is_float(tensor_.type), "a floating type"); }
  const Expect& of_integers() const { return typed(is_integer(tensor_.type), "int32 or int64"); }
  const Expect& typed(bool holds, const char* expected) const {
    if (holds || !tensor_) return *this;
    refuse(name_, std::string("has type ") + name_of(tensor_.type) + "; expected " + expected);
  }

  // The first `broadcast` axes may have length 1 instead, and those not listed must.
  const Expect& shaped(Lengths lengths, int broadcast = 0) const {
    for (int axis = 0; axis < 4 && tensor_; ++axis) {
      const Index found = tensor_.shape[axis];
      const Index length = axis < std::ssize(lengths) ? lengths.begin()[axis] : 1;
      if (length != kAny && found != length && !(found == 1 && axis < broadcast))
        refuse_shape(lengths, broadcast);
    }
    return *this;
  }
  const Expect& shaped_like(const Tensor& other) const {
    return shaped({other.shape[0], other.shape[1], other.shape[2], other.shape[3]});
  }

  const Expect& with_contiguous_rows() const {
    return that(
        tensor_.is_empty() || tensor_.shape[3] == 1 || tensor_.strides[3] == size_of(tensor_.type),
        "has gaps in its last axis; expected it to be contiguous");
  }

  const Expect& as_result() const {
    for (int axis = 0; axis < 4 && !tensor_.is_empty(); ++axis) {
      that(tensor_.shape[axis] == 1 || tensor_.strides[axis],
           "has a stride of 0; expected a place for each element of a result");
    }
    return with_contiguous_rows();
  }

  const Expect& aligned() const {
    Index all = reinterpret_cast<std::intptr_t>(tensor_.data);
    for (const Index stride : tensor_.strides) all |= stride;
    return that(!tensor_ || tensor_.is_empty() || all % size_of(tensor_.type) == 0,
                "is not aligned to its type");
  }

  // Integers, each from 0 to `most`.
  const Expect& counting_to(Index most) const {
    of_integers();
    if (!tensor_ || tensor_.is_empty()) return *this;
    const auto length = [&](int axis) { return tensor_.strides[axis] ? tensor_.shape[axis] : 1; };
    for (Index a = 0; a < length(0); ++a) {
      for (Index b = 0; b < length(1); ++b) {
        for (Index c = 0; c < length(2); ++c) {
          for (Index d = 0; d < length(3); ++d) {
            if (const Index value = tensor_.integer(a, b, c, d); value < 0 || value > most)
              refuse(name_,
                     "holds " + std::to_string(value) + "; expected 0 to " + std::to_string(most));
          }
        }
      }
    }
    return *this;
  }

  // Running totals.
  const Expect& rising_to(Index total) const {
    of_integers().shaped({kAny}).that(tensor_.shape[0] > 0, "is empty");
    if (!tensor_) return *this;
    bool rises = tensor_.integer(0) == 0 && tensor_.integer(tensor_.shape[0] - 1) == total;
    for (Index i = 1; i < tensor_.shape[0]; ++i)
      rises &= tensor_.integer(i - 1) <= tensor_.integer(i);
    if (!rises) refuse(name_, "does not rise from 0 to " + std::to_string(total));
    return *this;
  }

  const Expect& that(bool holds, const char* fault) const {
    require(holds || !tensor_, name_, fault);
    return *this;
  }

 private:
  // Within these limits no index or count of bytes overflows.
  NOINLINE void read(const ca_array& array) {
    constexpr double kMostElements = 0x1p52, kMostBytes = 0x1p56;
    require(0 < array.type && array.type < std::ssize(kTypes), name_, "has an unknown type");
    tensor_.data = static_cast<char*>(array.data);
    tensor_.type = static_cast<Type>(array.type);
    double elements = 1, bytes = 0;
    for (int axis = 0; axis < 4; ++axis) {
      const Index length = tensor_.shape[axis] = array.shape[axis];
      require(length >= 0, name_, "has a negative length");
      const bool is_unused = length == 1 || (axis == 3 && is_grouped(tensor_.type));
      tensor_.strides[axis] = is_unused ? 0 : array.strides[axis];
      elements *= static_cast<double>(std::max<Index>(length, 1));
      bytes += static_cast<double>(length) * std::abs(static_cast<double>(tensor_.strides[axis]));
    }
    require(elements <= kMostElements && bytes <= kMostBytes, name_, "is larger than any memory");
    require(array.data || tensor_.is_empty(), name_, "has NULL for its data");
  }

  [[noreturn]] NOINLINE void refuse_shape(Lengths lengths, int broadcast) const {
    std::string found, expected;
    for (int axis = 0; axis < 4; ++axis) {
      const Index length = axis < std::ssize(lengths) ? lengths.begin()[axis] : 1;
      found += (axis ? ", " : "") + std::to_string(tensor_.shape[axis]);
      expected += (axis ? ", " : "") + (length == kAny ? "any" : std::to_string(length)) +
                  (axis < broadcast && length != 1 && length != kAny ? " or 1" : "");
    }
    refuse(name_, "has shape (" + found + "); expected (" + expected + ")");
  }

  Tensor tensor_;
  const char* name_;
};

}  // namespace attention
