// The kernel of a write by index whose indices have been checked.
#pragma once

#include "runtime/kernel.h"

namespace tutti {

/// For any device. It calls the op's in-place form, on a copy of the table unless the plan lets it have that.
Kernel indexed_write_kernel(const Graph& program, const Node& node);

}  // namespace tutti
