// Compiled once per instruction set, with ND_ISA set to its name.
#include "parameters.h"
#include "rms_norm.h"

namespace nd::ND_ISA {

extern const KernelTable kernel_table;
const KernelTable kernel_table = {widen, pair_lanes, merge_sums, rms_norm_forward, rms_norm_backward};

}  // namespace nd::ND_ISA
