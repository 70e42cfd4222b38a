#include "runtime/accelerator/lowering.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <atomic>

#include "devices/link.h"
#include "rules/table.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// Waits for the operands, so the device idles meanwhile.
Kernel host_kernel(const Graph& program, const Node& node) {
  return [stock = dispatched_kernel(program, node)](const Frame& frame) {
    const Device& device = *frame.device;
    for (at::Tensor& input : frame.inputs) input = download(device, input, *device.stream()).tensor;
    if (!frame.inputs.empty()) device.mark().wait();
    stock(frame);
    for (at::Tensor& output : frame.outputs) {
      if (output.defined()) output = put(device, output);
    }
  };
}

/// Tries the device, and keeps to the host once that has turned out to lack the op for these dtypes.
Kernel device_or_host_kernel(const Graph& program, const Node& node) {
  return [on_device = dispatched_kernel(program, node), on_host = host_kernel(program, node),
          lacks = std::make_shared<std::atomic<bool>>()](const Frame& frame) {
    try {
      if (!*lacks) return on_device(frame);
    } catch (const c10::NotImplementedError&) {
      *lacks = true;
    }
    on_host(frame);
  };
}

Kernel full_kernel(const Graph& program, const Node& node) {
  const Type& type = program.values[node.outputs.front()];
  return [&type, &value = *node.find("value"), strides = dense_strides(type.shape, type.order)](const Frame& frame) {
    const auto* slot = std::get_if<Slot>(&value);
    frame.outputs[0] =
        at::empty_strided(type.shape, strides, at::TensorOptions(frame.device->place()).dtype(to_aten(type.dtype)))
            .fill_(slot != nullptr ? to_aten(frame.numbers[slot->index]) : at::Scalar(std::get<int64_t>(value)));
  };
}

/// On CUDA, a bad index is an assert that destroys the context, and with it the parameters.
bool may_assert(const Graph& program, const Node& node) {
  if (const Rule* rule = find_rule(node.op)) return rule->fallible;
  const auto is_index = [&](ValueId input) {
    return !is_floating(program.values[input].dtype) && !is_complex(program.values[input].dtype);
  };
  return node.op.starts_with("aten::") && std::ranges::any_of(node.inputs, is_index);
}

/// Random numbers are the same on every kind of device.
bool takes_generator(const Node& node) {
  return std::ranges::any_of(node.args, [](const Arg& arg) {
    const auto* slot = std::get_if<Slot>(&arg.value);
    return slot != nullptr && slot->form == Slot::Form::kGenerator;
  });
}

}  // namespace

Kernel accelerator_kernel(const Graph& program, const Node& node) {
  if (node.op == ops::kChain) return chain_kernel(node);
  if (node.op == ops::kFull) return full_kernel(program, node);
  if (node.inputs.empty() || takes_generator(node) || may_assert(program, node)) return host_kernel(program, node);
  return device_or_host_kernel(program, node);
}

}  // namespace tutti
