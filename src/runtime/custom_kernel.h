// The kernels of other libraries' ops.
#pragma once

#include "runtime/kernel.h"

namespace tutti {

/// As `dispatched_kernel`. But the op is looked up at each run, since its library may have been replaced, and a result
/// that the library still holds is copied.
Kernel custom_kernel(const Graph& program, const Node& node);

/// Whether the calling thread is inside such a kernel, where it must not wait for the pool.
bool in_custom_kernel();

}  // namespace tutti
