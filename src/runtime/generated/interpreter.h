// A loop, term by term, with ATen's ops. It is what `sim` runs, what a new kernel is checked against, and what takes
// the place of one that fails.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "ir/loop.h"

namespace tutti {

/// The loop with its accesses counted in the strides of these tensors. Throws if one reaches outside its tensor.
Loop bound(Loop loop, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs);

/// For a loop that is bound to these tensors, on whichever device they are.
void interpret(const Loop& loop, std::span<const at::Tensor> inputs, std::span<const at::Tensor> outputs,
               std::span<const Number> numbers);

}  // namespace tutti
