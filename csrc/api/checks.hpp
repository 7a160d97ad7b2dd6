// From the caller's structs to what the kernel takes. These are the only checks of a call: past
// them, nothing that the structs say can make the kernel reach outside the arrays that they
// describe.
#pragma once

#include <forward_list>

#include "api/private.hpp"

namespace attention {

// A Call, and the arrays that were worked out for it.
struct CheckedCall : Call {
  Tensor mask;  // not yet part of the bounds; dense_mask.hpp

  Tensor new_integers(Index a, Index b, Index c = 1, Index d = 1) {
    return Tensor::contiguous(integers.emplace_front(a * b * c * d).data(), Type::int64, a, b, c,
                              d);
  }

  std::forward_list<std::vector<Index>> integers;
  std::forward_list<LoweredMask> masks;
};

void check_forward(const ca_call* given, CheckedCall& call);
Gradients check_backward(const ca_call* given, const ca_gradients* gradients, CheckedCall& call);
Tensor check_mask(const ca_array* mask);
Tokens check_transfer(const ca_call* given, const ca_array& k, const ca_array& v,
                      const ca_array& first_keys, Index first_key, bool stores, CheckedCall& call);

}  // namespace attention
