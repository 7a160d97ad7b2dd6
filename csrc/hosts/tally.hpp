// The counts behind `usage()`. Python owns the memory, and _usage.py has the same layout. Under
// `--run` it is a mapped file, which outlives a program that is killed and is shared by its
// children.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string_view>

namespace attention {

struct Tally {
  static constexpr int kLines = 256;

  struct Line {
    std::atomic<std::uint64_t> hash;  // 0 while it is free
    std::atomic<std::int64_t> is_served, calls, nanoseconds;
    char text[96];  // the shape of served calls, or else the reason
  } lines[kLines];

  // The last two lines take whatever finds no room.
  int line_for(bool is_served, std::string_view text) {
    const std::uint64_t hash = std::hash<std::string_view>()(text) | 1;
    for (int index = 0; index < kLines - 2; ++index) {
      if (lines[index].hash == hash || take(index, hash, is_served, text)) return index;
    }
    take(kLines - 1 - is_served, 1, is_served, "others");
    return kLines - 1 - is_served;
  }

 private:
  bool take(int index, std::uint64_t hash, bool is_served, std::string_view text) {
    Line& line = lines[index];
    std::uint64_t found = line.hash;
    if (found || !line.hash.compare_exchange_strong(found, hash)) return found == hash;
    text.copy(line.text, sizeof line.text - 1);
    line.is_served = is_served;
    return true;
  }
};

}  // namespace attention
