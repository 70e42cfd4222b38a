// A check of a tensor's values that is recorded like any op.
#pragma once

#include <ATen/core/Tensor.h>

namespace tutti {

/// `values`, or a failure with this message unless all lie between 0 and `most`.
at::Tensor checked(const at::Tensor& values, double most, const char* message);

}  // namespace tutti
