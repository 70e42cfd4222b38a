// Copies within a device, between devices, and to and from the host. Any thread may call these.
#pragma once

#include <ATen/core/Tensor.h>

#include "sim/world.h"

namespace tutti::sim {

/// On the current stream of the device `on`, which is one of the two. The link's faults apply.
void copy_over_link(int on, int to_device, Bytes to, int from_device, Bytes from);

/// `aten::copy_`, where at least one side is a sim tensor.
at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool non_blocking);

/// `aten::_local_scalar_dense`. It waits for the current stream.
at::Scalar local_scalar(const at::Tensor& self);

}  // namespace tutti::sim
