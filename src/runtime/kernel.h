// One node of a program, ready to run.
#pragma once

#include <ATen/core/TensorBody.h>

#include <functional>
#include <span>

#include "devices/device.h"
#include "graph/graph.h"

namespace tutti {

/// What a kernel works on. An output is undefined on entry, or an input that may be overwritten if its strides suit.
struct Frame {
  Device& device;
  std::span<at::Tensor> inputs;
  std::span<at::Tensor> outputs;
  std::span<const Number> numbers;
};

/// Holds no state, so it may be called from any thread. The program that it was made from must outlive it.
using Kernel = std::function<void(const Frame&)>;

Kernel kernel_for(const Graph& program, const Node& node);

}  // namespace tutti
