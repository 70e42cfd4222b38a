#include "runtime/gpu/lowering.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <atomic>
#include <sstream>
#include <unordered_map>

#include "devices/link.h"
#include "observe/journal.h"
#include "rules/table.h"
#include "runtime/custom_kernel.h"
#include "runtime/gpu/call.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// Waits for the operands, so the device idles meanwhile.
Kernel host_kernel(const Graph& program, const Node& node) {
  return [&node, stock = node.op.is_builtin() ? dispatched_kernel(program, node)
                                              : custom_kernel(program, node)](const Frame& frame) {
    const Device& device = *frame.device;
    for (at::Tensor& input : frame.inputs) input = download(device, input, *device.stream()).tensor;
    if (!frame.inputs.empty()) device.record_event().wait();
    const double start = Journal::steady_seconds();
    stock(frame);
    journal().fell_back(node.op.name(), Journal::steady_seconds() - start);
    for (at::Tensor& output : frame.outputs) {
      if (output.defined()) output = put(device, output);
    }
  };
}

/// Tries the device, and keeps to the host once that has turned out to lack the op for these dtypes. Of an op without a
/// rule, CUDA may also refuse arguments that the CPU takes, or give results of other types than the recorded ones.
Kernel device_or_host_kernel(const Graph& program, const Node& node, Kernel on_device) {
  return
      [on_device = std::move(on_device), on_host = host_kernel(program, node),
       is_fallback = node.work == Work::kFallback, lacks = std::make_shared<std::atomic<bool>>()](const Frame& frame) {
        try {
          if (!*lacks) return on_device(frame);
        } catch (const c10::OutOfMemoryError&) {
          throw;
        } catch (const c10::Error& error) {
          if (!is_fallback && dynamic_cast<const c10::NotImplementedError*>(&error) == nullptr) throw;
        }
        on_host(frame);
        *lacks = true;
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

/// Drawn on the host, and uploaded as one byte for each element.
Results bernoulli(DeviceCall& call) {
  call.set("dtype", at::kBool);
  return {put(*call.frame().device, call.run().front())};
}

/// CUDA leaves the buffer empty, but the backward op may yet run on a CPU, which reads it.
Results log_sigmoid(DeviceCall& call) {
  const at::Tensor buffer = call.tensor("self").abs().neg_().exp_();
  return {call.run().front(), buffer};
}

/// For a node whose buffer nothing reads, as in a loss.
Results log_sigmoid_alone(DeviceCall& call) {
  const at::Tensor output = call.run().front();
  return {output, at::empty_like(output)};
}

bool is_read(const Graph& program, ValueId value) {
  return std::ranges::count(program.outputs, value) > 0 || std::ranges::any_of(program.nodes, [&](const Node& node) {
           return node.op != OpKind::kRelease && std::ranges::count(node.inputs, value) > 0;
         });
}

/// CUDA's own kernel waits for the device, to read the value.
Results masked_fill(DeviceCall& call) {
  const at::Tensor self = call.tensor("self");
  const at::Tensor value = call.tensor("value");
  return value.is_cpu() ? call.run() : Results{at::where(call.tensor("mask"), value.to(self.scalar_type()), self)};
}

std::vector<LoweringRow> other_lowerings() {
  return {
      {"tutti::bernoulli", {bernoulli}},
      {"aten::log_sigmoid_forward", {log_sigmoid, true}},
      {"aten::masked_fill.Tensor", {masked_fill, true}},
  };
}

/// Null if the op runs as it is.
const Lowering* find_lowering(const std::string& op) {
  // Never destroyed: workers may still be running when statics are.
  static const auto* const table = [] {
    auto* built = new std::unordered_map<std::string, Lowering>;
    for (const auto rows :
         {attention_lowerings, guard_lowerings, norm_lowerings, ragged_lowerings, rnn_lowerings, other_lowerings}) {
      for (const LoweringRow& row : rows()) {
        std::istringstream words{std::string(row.ops)};
        for (std::string name; words >> name;) built->emplace(name, row.lowering);
      }
    }
    return built;
  }();
  const auto found = table->find(op);
  return found == table->end() ? nullptr : &found->second;
}

/// On CUDA, a bad index is an assert that destroys the context, and with it the parameters.
bool may_assert(const Graph& program, const Node& node) {
  if (const Rule* rule = find_rule(node.op.name())) return rule->fallible;
  const auto is_index = [&](ValueId input) {
    return !is_floating(program.values[input].dtype) && !is_complex(program.values[input].dtype);
  };
  return node.op.name().starts_with("aten::") && !takes_any_integers(node.op.name()) &&
         (std::ranges::any_of(node.inputs, is_index) || node.op.name().find("_assert_") != std::string::npos);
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
  if (!node.op.is_builtin()) return device_or_host_kernel(program, node, custom_kernel(program, node));
  if (node.op == OpKind::kChain) return chain_kernel(program, node);
  if (node.find("guarded") != nullptr) return device_or_host_kernel(program, node, dispatched_kernel(program, node));
  if (node.op == OpKind::kFull) return full_kernel(program, node);
  if (node.op == "aten::log_sigmoid_forward" && !is_read(program, node.outputs.back())) {
    return lowered_kernel(program, node, {log_sigmoid_alone, true});
  }
  if (const Lowering* lowering = wide_matmul_lowering(program, node)) return lowered_kernel(program, node, *lowering);
  // A lowering relies on what the op's rule has checked.
  if (const Lowering* lowering = node.work == Work::kFallback ? nullptr : find_lowering(node.op.name())) {
    return device_or_host_kernel(program, node, lowered_kernel(program, node, *lowering));
  }
  if (node.inputs.empty() || takes_generator(node) || may_assert(program, node)) return host_kernel(program, node);
  return device_or_host_kernel(program, node, stock_kernel(program, node));
}

}  // namespace tutti
