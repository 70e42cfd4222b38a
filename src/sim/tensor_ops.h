// The ops that make, view and resize sim tensors, and so compute nothing.
#pragma once

#include <torch/library.h>

namespace tutti::sim {

/// Registers them, and the copies, with ATen's library for the device. Called once, as the library loads.
void register_tensor_ops(torch::Library& library);

}  // namespace tutti::sim
