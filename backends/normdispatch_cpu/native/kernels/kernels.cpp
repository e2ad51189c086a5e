// The shared kernels. Like every kernels.cpp, this is compiled once per instruction set, with ND_ISA set to its name.
#include "centred_sums.h"
#include "channel_map.h"
#include "flags.h"
#include "parameters.h"

namespace nd::ND_ISA {

const KernelTable kernel_table = {
    Isa::ND_ISA,
    sizeof(Pack<float>),
    widen,
    pair_lanes,
    merge_sums,
    flag_nonzero,
    flush_sums,
    add_up,
    finish_streaming,
    sum_planes,
    sum_columns,
    map_channels,
};

}  // namespace nd::ND_ISA
