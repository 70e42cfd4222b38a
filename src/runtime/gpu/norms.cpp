// The norms. Nodes have the CPU's signatures, whose parameters may be wider than the input. BatchNorm goes to cuDNN
// where stock PyTorch sends it there.
#include <ATen/Context.h>
#include <ATen/native/Normalization.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cudnn_batch_norm.h>
#include <ATen/ops/cudnn_batch_norm_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/ones.h>

#include <limits>

#include "runtime/gpu/call.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;

void widen_all(DeviceCall& call, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const Tensor tensor = call.tensor(name); tensor.defined()) call.set(name, widen(tensor));
  }
}

/// CUDA's layer and group norms take none of these if it is wider than the input.
void unmix(DeviceCall& call, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const Tensor tensor = call.tensor(name);
    if (tensor.defined() && tensor.scalar_type() != call.tensor("input").scalar_type()) {
      return widen_all(call, {"input", "grad_out", "weight", "bias"});
    }
  }
}

Results layer_norm(DeviceCall& call) {
  unmix(call, {"weight", "bias"});
  widen_all(call, {"mean", "rstd"});
  return call.run();
}

Results group_norm(DeviceCall& call) {
  unmix(call, {"weight", "bias", "mean"});
  // Only the CPU's kernels take channels last.
  for (const char* name : {"input", "grad_out"}) {
    if (call.takes(name)) call.set(name, call.tensor(name).contiguous());
  }
  return call.run();
}

Tensor dense(const Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous(tensor.suggest_memory_format()) : tensor;
}

bool suits_cudnn(const DeviceCall& call, const Tensor& bias, bool training) {
  constexpr int64_t kLargestTrainingBatch = 880'801;
  constexpr int64_t kLargestEvaluationBatch = 65'535;
  const Tensor input = call.tensor("input");
  const Tensor weight = call.tensor("weight");
  const Tensor mean = call.tensor("running_mean");
  const Tensor variance = call.tensor("running_var");
  const bool suits = at::globalContext().userEnabledCuDNN() && weight.defined() && bias.defined() &&
                     mean.defined() == variance.defined() && input.scalar_type() != at::kBFloat16 &&
                     weight.scalar_type() == to_aten(widened(from_aten(input.scalar_type()))) && input.dim() >= 3 &&
                     input.dim() <= 5 && input.numel() > 0 && input.numel() < std::numeric_limits<int32_t>::max() &&
                     input.size(0) <= (training ? kLargestTrainingBatch : kLargestEvaluationBatch);
  // PyTorch knows which cuDNN it has, if any, but answers only for a real GPU.
  return suits && (!input.is_cuda() || at::native::_select_batch_norm_backend(input, weight, bias, mean, variance,
                                                                              training, call["eps"].toDouble()) ==
                                           at::native::BatchNormBackend::Cudnn);
}

Results batch_norm(const DeviceCall& call, const Tensor& mean, const Tensor& variance, bool training) {
  const Tensor input = call.tensor("input");
  const Tensor weight = call.tensor("weight");
  const Tensor bias = call.tensor("bias");
  const double momentum = call["momentum"].toDouble();
  const double eps = call["eps"].toDouble();
  if (suits_cudnn(call, bias, training)) {
    auto [output, saved_mean, saved_invstd, reserve] = at::cudnn_batch_norm(
        dense(input), dense(weight), dense(bias), dense(mean), dense(variance), training, momentum, eps);
    return {output, saved_mean, saved_invstd, mean, variance};
  }
  auto [output, saved_mean, saved_invstd] =
      at::native_batch_norm(input, weight, bias, mean, variance, training, momentum, eps);
  return {output, saved_mean, saved_invstd, mean, variance};
}

Results train_batch_norm(DeviceCall& call) {
  const std::array old{call.tensor("running_mean"), call.tensor("running_var")};
  TORCH_CHECK_NOT_IMPLEMENTED(old[0].defined() == old[1].defined(), "CUDA needs both running statistics or none");
  if (!old[0].defined()) return batch_norm(call, {}, {}, true);
  // The old statistics must outlast a step that fails.
  const std::array updated{at::empty(old[0].sizes(), old[0].options()), at::empty(old[1].sizes(), old[1].options())};
  at::_foreach_copy_(updated, old);
  return batch_norm(call, updated[0], updated[1], true);
}

Results evaluate_batch_norm(DeviceCall& call) {
  return batch_norm(call, call.tensor("running_mean"), call.tensor("running_var"), false);
}

Results batch_norm_backward(DeviceCall& call) {
  const Tensor input = call.tensor("input");
  const c10::List<bool> wanted = call["output_mask"].toBoolList();
  widen_all(call, {"save_mean", "save_invstd"});
  // With channels last, cuDNN may want a reserve from its forward pass, which no node carries.
  if (call["train"].toBool() && wanted.get(0) && input.suggest_memory_format() == at::MemoryFormat::Contiguous &&
      suits_cudnn(call, call.tensor("weight"), true)) {
    auto [grad_input, grad_weight, grad_bias] = at::cudnn_batch_norm_backward(
        input.contiguous(), call.tensor("grad_out").contiguous(), dense(call.tensor("weight")), {}, {},
        dense(call.tensor("save_mean")), dense(call.tensor("save_invstd")), call["eps"].toDouble(),
        at::empty({0}, input.options().dtype(at::kByte)));
    return {grad_input, grad_weight, grad_bias};
  }
  const auto wide = input.options().dtype(to_aten(widened(from_aten(input.scalar_type()))));
  for (const char* name : {"save_mean", "save_invstd"}) {
    if (!call["train"].toBool()) call.set(name, at::empty({0}, wide));
  }
  // CUDA's kernel makes these two gradients in the likeness of the weight.
  if (!call.tensor("weight").defined() && (wanted.get(1) || wanted.get(2))) {
    call.set("weight", at::ones({input.size(1)}, wide));
    widen_all(call, {"running_mean", "running_var"});
  }
  return call.run();
}

}  // namespace

std::vector<LoweringRow> norm_lowerings() {
  return {
      {"aten::native_layer_norm aten::native_layer_norm_backward", {layer_norm}},
      {"aten::native_group_norm aten::native_group_norm_backward", {group_norm}},
      {"tutti::batch_norm", {train_batch_norm}},
      {"aten::native_batch_norm aten::_native_batch_norm_legit_no_training", {evaluate_batch_norm}},
      {"aten::native_batch_norm_backward", {batch_norm_backward}},
  };
}

}  // namespace tutti
