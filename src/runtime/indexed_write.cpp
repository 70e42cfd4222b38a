#include "runtime/indexed_write.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "runtime/boxed.h"
#include "runtime/tensors.h"

namespace tutti {

Kernel indexed_write_kernel(const Graph& program, const Node& node) {
  std::string name = node.op.name();
  name.insert(std::min(name.find('.'), name.size()), "_");
  const auto write = [op = find_op(name), call = std::make_shared<const BoxedCall>(node)](const Frame& frame) {
    torch::jit::Stack stack = call->stack_for(frame.inputs, frame.numbers);
    stack.front() = frame.outputs[0];
    op.callBoxed(stack);
  };
  return [write, &type = program.values[node.outputs.front()]](const Frame& frame) {
    at::Tensor& table = frame.outputs[0];
    if (!table.defined() || !table.is_non_overlapping_and_dense()) {
      table = at::empty_strided(type.shape, dense_strides(type.shape, type.order), frame.inputs[0].options());
      frame.write([](const Frame& now) { now.outputs[0].copy_(now.inputs[0]); });
    }
    frame.write(write);
    if (frame.prepared != nullptr) frame.prepared->writes.back().is_repeatable = false;
  };
}

}  // namespace tutti
