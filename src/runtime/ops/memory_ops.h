#pragma once

#include <ATen/core/TensorBody.h>

namespace tutti {

/// A copy of the bytes of a contiguous tensor as `count` elements of `dtype`, cut short or padded with zeros.
at::Tensor bitcast(const at::Tensor& self, at::ScalarType dtype, int64_t count);

}  // namespace tutti
