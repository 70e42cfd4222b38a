// What the recorder wants to know from autograd, whose headers are slow to compile.
#pragma once

#include <ATen/core/TensorBase.h>

namespace tutti {

/// Whether the calling thread is running a backward pass.
bool in_backward_pass();

/// Whether the tensor is a leaf that requires a gradient, or a view of one.
bool is_parameter(const at::TensorBase& tensor);

}  // namespace tutti
