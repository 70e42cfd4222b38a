// How a node runs on an accelerator.
#pragma once

#include "runtime/kernel.h"

namespace tutti {

/// For any node but a view or a scatter. What the device has no kernel for, or none that is safe on bad data, runs on
/// the host.
Kernel accelerator_kernel(const Graph& program, const Node& node);

/// Each op of a chain in one call for all its members.
Kernel chain_kernel(const Graph& program, const Node& node);

}  // namespace tutti
