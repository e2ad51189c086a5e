// Paddle's types, as far as releases 3.0 to 3.3 lay them out alike. phi::Allocation is not among those, so nothing here
// may call an inline method that looks into a tensor's holder. The build turns devirtualisation off for that reason.
#pragma once

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/memory_utils.h"
#include "paddle/phi/core/compat/convert_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace nd::table {

using Tensor = phi::DenseTensor;
using Context = phi::DeviceContext;
using phi::Attribute;
using phi::AttributeType;
using phi::DataType;
using phi::Kernel;
using phi::KernelContext;
using phi::KernelKey;

}  // namespace nd::table
