// From a value's parts to the whole and back, where all the tensors are on one device.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ir/sharding.h"

namespace tutti {

/// False for a copy of another part.
bool makes_up_value(const Sharding& sharding, size_t part);

/// The whole, dense and in its type's order. It reads only the tensors that make up the value. With `may_view`, shards
/// that lie side by side are not copied.
at::Tensor assemble(std::vector<at::Tensor> tensors, const Sharding& sharding, const Type& type, bool may_view);

/// Most often a view. Of partial sums, the first is the whole and the others are zeros.
at::Tensor part_of(const at::Tensor& whole, const Sharding& sharding, size_t part);

}  // namespace tutti
