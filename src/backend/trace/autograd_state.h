// What the recorder wants to know from autograd, whose headers are slow to compile.
#pragma once

#include <ATen/core/TensorBase.h>

namespace tutti {

/// Whether the calling thread is running a backward pass.
bool in_backward_pass();

/// The sequence number of the autograd node that the calling thread is running or has last made, or -1.
int64_t autograd_sequence(bool in_backward);

/// Has the calling thread run its backward passes itself, as it does for the CPU. They only record, so handing them to
/// autograd's thread for the device would cost two wake-ups and gain nothing. The user may turn that back on.
void keep_backward_on_this_thread();

/// Whether the tensor is a leaf that requires a gradient, or a view of one.
bool is_parameter(const at::TensorBase& tensor);

}  // namespace tutti
