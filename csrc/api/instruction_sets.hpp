// Picks one of the kernel's builds, when the library is first used.
#pragma once

#include "call.hpp"

namespace attention {

struct InstructionSet {
  const char* name;
  const Kernel& kernel;
};

// Those that are built and that this CPU runs, slowest first. Null past the last.
const InstructionSet* runnable_instruction_set(int place);

// The fastest, or the one that CAUSAL_ATTENTION_ISA names. These two throw for a name not among
// them.
const InstructionSet& instruction_set();
void use_instruction_set(const char* name);

}  // namespace attention
