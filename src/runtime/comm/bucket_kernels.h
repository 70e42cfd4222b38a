// The kernels that copy tensors into a collective's bucket, and out of it.
#pragma once

#include "runtime/kernel.h"

namespace tutti {

Kernel pack_kernel(const Graph& program, const Node& node);
Kernel unpack_kernel(const Graph& program, const Node& node);

}  // namespace tutti
