// What this project's own hosts may ask of the library beyond its header. None of it is a promise.
#pragma once

#include <memory>
#include <vector>

#include "call.hpp"

namespace attention {

// What `ca_call.reserved` may point to.
struct Extras {
  ca_array position{}, expiry{}, tiles{}, bits{};  // see Bounds
  double dropout = 0;
  std::uint64_t seed = 0;
  bool weights_only = false;
  bool slopes_scale_bias = false;  // see Call; for ca_forward only
  const ScoreProgram* score_program = nullptr;

  // See Source. Negative `keys` are as many as k has rows.
  Index keys = -1, kept = 0, dropped = 0;

  // With a type, k or v is the bytes of a cache's blocks: (slabs, KV heads, blocks, bytes).
  struct Blocks {
    Type element = Type::absent;
    Index dim = 0;
  } k_blocks, v_blocks;
};

// What the data of a CA_LOWERED_MASK array points to. An axis of length 1 stands for any length.
struct LoweredMask {
  Tensor start, stop;  // (batch, queries): around the keys that any head shows
  Tensor tiles, bits;  // key_set.hpp
  bool is_exact;       // whether start and stop say all

  std::vector<Index> integers;
  std::unique_ptr<char[]> bytes;
};

// What `ca_private` points to.
struct Private {
  // Moves k and v, laid out as q is, into the blocks of a call or out of them. Each sequence's
  // begin at its entry of `first_keys` or, with none, at `first_key`.
  ca_status (*transfer)(const ca_call* call, const ca_array* k, const ca_array* v,
                        const ca_array* first_keys, Index first_key, bool stores,
                        const ca_threads* threads);

  // Those that are built and that this CPU runs, slowest first. Null past the last.
  const char* (*instruction_set)(int place);
  ca_status (*use_instruction_set)(const char* name);

  // Null past the last.
  const char* (*product)(int place);
  // A bit for each that this thread's last ca_forward ran.
  unsigned (*products_run)();
  void (*narrow_anyway)(bool);  // see runtime/processor.hpp
};

}  // namespace attention
