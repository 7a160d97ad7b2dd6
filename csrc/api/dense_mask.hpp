// Lowers a dense mask to what the kernel skips by: bounds for each query, and a table of tiles.
#pragma once

#include "api/checks.hpp"

namespace attention {

// Throws if floats hold anything but 0 and -infinity.
LoweredMask lower_mask(const Tensor& mask, const Scheduler& scheduler);

// Makes a call's mask part of its bounds. So too its bias, if that only hides and may go.
void lower_masks(CheckedCall& call, bool keeps_bias, const Scheduler& scheduler);

}  // namespace attention
