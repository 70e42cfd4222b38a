// Sparse and nested tensors. Each is PyTorch's own structure around dense tutti tensors, its parts.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tutti {

/// A boxed kernel. It runs the op at once on CPU copies of its arguments, of any layout, and moves the results back.
void run_on_copies(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace tutti
