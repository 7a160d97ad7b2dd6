// The entry points of one instruction set's build. `Kernel` in call.hpp gathers them.
#pragma once

#include "call.hpp"

namespace attention::ISA {

unsigned forward(const Call& call, const Scheduler& scheduler);
void backward(const Call& call, const Gradients& gradients, const Scheduler& scheduler);
void transfer(const Call& call, const Tokens& tokens, bool stores, const Scheduler& scheduler);

}  // namespace attention::ISA
