// How a node runs on a CPU device.
#pragma once

#include "runtime/kernel.h"

namespace tutti {

/// For any node but a view or a scatter: tutti's own kernel where that is faster, and otherwise ATen's.
Kernel cpu_kernel(const Graph& program, const Node& node, const Cluster& cluster);

}  // namespace tutti
