// PyTorch's global switches that decide what a kernel computes. A script sets them only on rank 0.
#pragma once

#include "ir/type.h"

namespace tutti {

Ints global_flags();

/// Throws `Error` unless they could have come from `global_flags`.
void adopt_global_flags(const Ints& flags);

}  // namespace tutti
