// Dropout as a hash of (seed, batch row, head, position, key); reference.py spells out the same.
#pragma once

#include "simd/elements.hpp"

namespace attention::ISA {

constexpr std::uint32_t kGoldenRatio = 0x9e3779b9;

template <class Word>
INLINE Word mix(Word x, Word salt = Word{}) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = ((x ^ x >> 15) + salt) * 0x735a2d97u;
  return x ^ x >> 15;
}

// Two words for each query, so that no two queries draw shifted copies of one sequence.
struct DropoutStream {
  std::uint32_t start, salt;

  DropoutStream(std::uint64_t seed, Index batch, Index head, Index position) {
    const auto low = static_cast<std::uint32_t>(seed),
               high = static_cast<std::uint32_t>(seed >> 32);
    start = mix(low ^ kGoldenRatio, high);
    salt = mix(high ^ 0x85ebca6bu, low);
    for (const Index counter : {batch, head, position}) {
      start = mix(start + static_cast<std::uint32_t>(counter));
      salt = mix(salt + static_cast<std::uint32_t>(counter));
    }
  }
};

// The draws of one vector of queries.
template <class T>
class DropoutDraws {
 public:
  DropoutDraws(const std::uint32_t* starts, const std::uint32_t* salts, double dropout)
      : starts_(read_bytes<Words<T>>(starts)),
        salts_(read_bytes<Words<T>>(salts)),
        threshold_(static_cast<std::int32_t>(dropout * 0x1p24)) {}

  // All ones in the lanes that keep `key`.
  INLINE Bits<T> survivors(Index key) const {
    const Words<T> draws = mix(starts_ + static_cast<std::uint32_t>(key) * kGoldenRatio, salts_);
    return __builtin_convertvector((Vec<T, std::int32_t>)(draws >> 8) >= threshold_, Bits<T>);
  }

 private:
  Words<T> starts_, salts_;
  std::int32_t threshold_;
};

}  // namespace attention::ISA
