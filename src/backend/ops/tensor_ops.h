#pragma once

#include <ATen/core/TensorBody.h>

namespace torch {
class Library;
}

namespace tutti {

/// Gives a tutti tensor these sizes and strides, and grows its storage if they need more.
void set_geometry(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides);

void register_tensor_ops(torch::Library& m);

}  // namespace tutti
