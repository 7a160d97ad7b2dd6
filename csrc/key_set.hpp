// The part of a mask that bounds cannot say is a table of 128 x 128 tiles:
//
//   tiles   integers (batch or 1, heads or 1, query tiles, key tiles): each one's index into `bits`
//   bits    bytes (kinds, queries of a tile, 16): a KeySet for each query
//
// Kind 0 is empty and kind 1 is full.
#pragma once

#include <bit>

#include "call.hpp"

namespace attention {

constexpr int kMaskTile = 128;  // queries and keys; TILE in _masks/tiles.py
constexpr Index kEmptyTile = 0, kFullTile = 1;

// Some of a tile's keys. Key j is bit j % 8 of byte j / 8.
struct KeySet {
  static_assert(std::endian::native == std::endian::little);
  std::uint64_t low = 0, high = 0;

  static KeySet between(int begin, int end) { return below(end) & ~below(begin); }

  KeySet operator&(KeySet other) const { return {low & other.low, high & other.high}; }
  KeySet operator|(KeySet other) const { return {low | other.low, high | other.high}; }
  KeySet operator~() const { return {~low, ~high}; }

  bool empty() const { return !(low | high); }
  int size() const { return std::popcount(low) + std::popcount(high); }
  int begin() const { return low ? std::countr_zero(low) : 64 + std::countr_zero(high); }
  int end() const { return high ? 128 - std::countl_zero(high) : 64 - std::countl_zero(low); }

 private:
  static KeySet below(int key) {
    const auto ones = [](int count) { return count < 64 ? (1ull << count) - 1 : ~0ull; };
    return {ones(key), ones(std::max(key - 64, 0))};
  }
};

}  // namespace attention
