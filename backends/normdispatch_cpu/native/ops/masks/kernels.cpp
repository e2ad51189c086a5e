#include "mask_add.h"
#include "masked_softmax.h"

namespace nd::ND_ISA {

const MaskKernels mask_kernels = {mask_add_forward, mask_add_backward, masked_softmax_forward, masked_softmax_backward};

}  // namespace nd::ND_ISA
