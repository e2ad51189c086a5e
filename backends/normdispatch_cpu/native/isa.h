// The choice of instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernel_table.h"

namespace nd {

// Those that were built and that this processor can run, best first.
std::vector<std::string> instruction_sets();

std::string active_instruction_set();
void use_instruction_set(const std::string& name);

// A call reads this once, and picks its op's table by `isa`, because another thread may change the choice.
const KernelTable& active_kernels();

}  // namespace nd
