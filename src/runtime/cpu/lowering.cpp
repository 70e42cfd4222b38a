#include "runtime/cpu/lowering.h"

#include <ATen/EmptyTensor.h>

#include <ATen/Context.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/mkldnn_convolution.h>

#include <algorithm>
#include <utility>

#include "devices/cpu_kernels.h"
#include "rules/table.h"
#include "runtime/custom_kernel.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;

/// A node's arguments while it runs.
class Call : public CallView {
 public:
  Call(const Graph& program, const Node& node, const Frame& frame)
      : CallView(node, {}), program_(program), frame_(frame) {}

  /// Undefined if it is `None`.
  at::Tensor tensor(const char* name) const { return has(name) ? frame_.inputs[index_of(name)] : at::Tensor(); }

  std::optional<at::Scalar> scalar(const char* name) const {
    if (const auto* slot = std::get_if<Slot>(node().find(name))) return to_aten(frame_.numbers[slot->index]);
    return has(name) ? std::optional<at::Scalar>(constant(name, 0)) : std::nullopt;
  }

  bool wants(int result) const { return node().outputs[result] != kNoValue; }
  const Type& result_type(int result) const { return program_.values[node().outputs[result]]; }

  /// Says whether the result is defined.
  bool give(int result, at::Tensor value) const { return (frame_.outputs[result] = std::move(value)).defined(); }

 private:
  const Graph& program_;
  const Frame& frame_;
};

/// Gives all of a node's results, or says that it leaves them to ATen.
using Shortcut = bool (*)(const Call&);

void run_fusion(const Fusion& fusion, const Frame& frame) {
  c10::SmallVector<FormulaInput, 32> inputs;
  for (const Fusion::Source& source : fusion.sources) {
    if (const auto* operand = std::get_if<Operand>(&source)) {
      inputs.push_back({.tensor = &frame.inputs[operand->index]});
    } else if (const auto* slot = std::get_if<Slot>(&source)) {
      inputs.push_back({.number = to_aten(frame.numbers[slot->index]).toDouble()});
    } else {
      inputs.push_back({.number = std::get<double>(source)});
    }
  }
  run_formula(fusion.formula, {inputs.data(), inputs.size()}, frame.outputs);
}

Kernel fused_kernel(const Fusion& fusion, const Type& type) {
  return [&fusion, &type, strides = dense_strides(type.shape, type.order)](const Frame& frame) {
    for (at::Tensor& output : frame.outputs) {
      if (output.defined() && has_strides(output, strides)) continue;
      output = at::detail::empty_strided_cpu(type.shape, strides, to_aten(type.dtype));
    }
    frame.write([&fusion](const Frame& now) { run_fusion(fusion, now); });
  };
}

bool matmul(const Call& call) {
  const bool is_biased = call.has("mat1");
  const auto is_one = [&](const char* name) { return call.scalar(name).value_or(1).equal(1); };
  return is_one("alpha") && is_one("beta") &&
         call.give(0, cpu_matmul(call.tensor(is_biased ? "mat1" : "self"), call.tensor("mat2"),
                                 is_biased ? call.tensor("self") : Tensor()));
}

ConvolutionGeometry geometry_of(const Call& call) {
  const auto pair = [&](const char* name) {
    const Ints both = call.integers(name, 2);
    return std::array{both[0], both[1]};
  };
  return {pair("stride"), pair("padding"), pair("dilation"), call.flag("transposed"), call.integer("groups")};
}

/// For one volume of few channels or slices, as a shard may be, ATen would write out every window.
bool convolution_of_volume(const Call& call) {
  if (!at::hasMKLDNN() || !at::globalContext().userEnabledMkldnn() || call.flag("transposed") ||
      call.tensor("input").numel() == 0)
    return false;
  const auto blocked = [&](const char* name) { return call.tensor(name).contiguous().to_mkldnn(); };
  const Ints stride = call.integers("stride", 3);
  const Ints padding = call.integers("padding", 3);
  const Ints dilation = call.integers("dilation", 3);
  const Tensor weight = call.tensor("weight").contiguous();
  if (!call.has("grad_output")) {
    const Tensor bias = call.has("bias") ? call.tensor("bias").contiguous() : Tensor();
    return call.give(0, at::mkldnn_convolution(call.tensor("input"), weight, bias, padding, stride, dilation,
                                               call.integer("groups")));
  }
  const auto [of_input, of_weight, of_bias] = at::convolution_backward(
      blocked("grad_output"), blocked("input"), weight, Ints{weight.size(0)}, stride, padding, dilation, false, Ints(3),
      call.integer("groups"), {call.wants(0), call.wants(1), call.wants(2)});
  return (!call.wants(0) || call.give(0, of_input.to_dense())) &&
         (!call.wants(1) || call.give(1, of_weight.to_dense())) && (!call.wants(2) || call.give(2, of_bias.to_dense()));
}

bool convolution(const Call& call) {
  const Tensor input = call.tensor("input");
  if (input.dim() == 5) return convolution_of_volume(call);
  return input.dim() == 4 && call.give(0, convolve(input, call.tensor("weight"), call.tensor("bias"),
                                                   call.result_type(0).shape, geometry_of(call)));
}

bool convolution_backward(const Call& call) {
  const Tensor grad = call.tensor("grad_output");
  if (grad.dim() == 5) return convolution_of_volume(call);
  if (grad.dim() != 4 || !(call.wants(0) || call.wants(1))) return false;
  const ConvolutionGeometry forward = geometry_of(call);
  ConvolutionGeometry backward = forward;
  backward.transposed = !forward.transposed;
  return (!call.wants(0) ||
          call.give(0, convolve(grad, call.tensor("weight"), {}, call.result_type(0).shape, backward))) &&
         (!call.wants(1) ||
          call.give(1, conv_weight_gradient(call.tensor("input"), grad, call.tensor("weight"), forward))) &&
         (!call.wants(2) || call.give(2, grad.sum({0, 2, 3})));
}

bool attention(const Call& call) {
  if (!call.integers("kernels").empty() || call.flag("bias_grad") ||
      (!call.integers("shard").empty() && call.flag("is_causal")) ||
      call.tensor("query").size(3) != call.tensor("value").size(3)) {
    return false;
  }
  const std::optional<at::Scalar> scale = call.scalar("scale");
  std::array results = attend({call.tensor("query"), call.tensor("key"), call.tensor("value"), call.tensor("bias"),
                               call.flag("is_causal"), scale ? std::optional(scale->toDouble()) : std::nullopt,
                               call.tensor("grad"), call.tensor("out"), call.tensor("logsumexp")});
  for (int i = 0; i < (call.has("grad") ? 3 : 2); ++i) {
    if (!call.give(i, std::move(results[i]))) return false;
  }
  return true;
}

bool moments_of_channels(const Call& call) {
  const Tensor self = call.tensor("self");
  Ints others{0};
  for (int64_t dim = 2; dim < self.dim(); ++dim) others.push_back(dim);
  return !call.flag("keepdim") && call.integers("dim") == others && call.give(0, channel_moments(self));
}

/// Only the two sums, as the op's rewrite asks for them.
bool batch_norm_backward(const Call& call) {
  if (call.wants(0) || !call.flag("train") || !call.has("save_mean") || !call.has("save_invstd")) return false;
  auto [weight, bias] = batch_norm_sums(call.tensor("grad_out"), call.tensor("input"), call.tensor("save_mean"),
                                        call.tensor("save_invstd"));
  return call.give(1, std::move(weight)) && call.give(2, std::move(bias));
}

Shortcut shortcut_for(const Graph& program, const Node& node) {
  static constexpr auto kShortcuts = std::to_array<std::pair<std::string_view, Shortcut>>({
      {"aten::mm", matmul},
      {"aten::addmm", matmul},
      {"aten::bmm", matmul},
      {"aten::convolution", convolution},
      {"aten::convolution_backward", convolution_backward},
      {"aten::native_batch_norm_backward", batch_norm_backward},
      {"tutti::moments", moments_of_channels},
      {"tutti::attention", attention},
      {"tutti::attention_backward", attention},
  });
  const auto* found = std::ranges::find(kShortcuts, node.op.name(), &std::pair<std::string_view, Shortcut>::first);
  if (found == kShortcuts.end() || node.work == Work::kFallback) return nullptr;
  // Shortcuts read bare memory, and the plan may have come from another machine, so the op's rule checks it again.
  const auto is_float = [&](ValueId input) { return program.values[input].dtype == DType::kFloat; };
  return std::ranges::all_of(node.inputs, is_float) && signature_in(program, node) ? found->second : nullptr;
}

/// ATen's kernels share nothing smaller among threads.
bool is_large(const Graph& program, const Node& node) {
  constexpr int64_t kGrain = 32768;
  const auto large = [&](ValueId value) { return value != kNoValue && program.values[value].numel() >= kGrain; };
  return std::ranges::any_of(node.inputs, large) || std::ranges::any_of(node.outputs, large);
}

}  // namespace

Kernel cpu_kernel(const Graph& program, const Node& node, const Cluster& cluster) {
  if (node.op == OpKind::kFused)
    return fused_kernel(std::get<Fusion>(*node.find("body")), program.values[node.outputs.front()]);
  Kernel stock = node.op.is_builtin() ? stock_kernel(program, node) : custom_kernel(program, node);
  // It cannot be split, so the other devices would only wait for it.
  if (node.work == Work::kFallback && cluster.shared_memory && cluster.size() > 1 && is_large(program, node)) {
    return [stock = std::move(stock)](const Frame& frame) { on_all_cores([&] { stock(frame); }); };
  }
  const Shortcut shortcut = cluster.devices[node.device].has_own_cpu_kernels() ? shortcut_for(program, node) : nullptr;
  if (shortcut == nullptr) return stock;
  return [&program, &node, shortcut, stock = std::move(stock)](const Frame& frame) {
    if (!shortcut(Call(program, node, frame))) stock(frame);
  };
}

}  // namespace tutti
