// Compiled once per instruction set, with ND_ISA set to its name.
#include "centred_sums.h"
#include "channel_map.h"
#include "mask_add.h"
#include "masked_softmax.h"
#include "parameters.h"
#include "rms_norm.h"

namespace nd::ND_ISA {

extern const KernelTable kernel_table;
const KernelTable kernel_table = {
    sizeof(Pack<float>),
    widen,
    pair_lanes,
    merge_sums,
    rms_norm_forward,
    rms_norm_backward,
    flag_nonzero,
    flush_sums,
    add_up,
    finish_streaming,
    mask_add_forward,
    mask_add_backward,
    masked_softmax_forward,
    masked_softmax_backward,
    sum_planes,
    sum_columns,
    map_channels,
};

}  // namespace nd::ND_ISA
