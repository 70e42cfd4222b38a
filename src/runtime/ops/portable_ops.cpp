// tutti's own ops for work whose best kernel differs between kinds of device, with their CPU kernels.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/native_batch_norm.h>

#include "runtime/ops/define.h"

namespace tutti {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

/// Training-mode BatchNorm that returns the new running statistics where ATen's overwrites the old.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> batch_norm(const Tensor& input, const MaybeTensor& weight,
                                                              const MaybeTensor& bias, const MaybeTensor& running_mean,
                                                              const MaybeTensor& running_var, double momentum,
                                                              double eps) {
  const Tensor new_mean = running_mean ? running_mean->clone() : Tensor();
  const Tensor new_var = running_var ? running_var->clone() : Tensor();
  return std::tuple_cat(at::native_batch_norm(input, weight, bias, new_mean, new_var, true, momentum, eps),
                        std::tuple(new_mean, new_var));
}

/// The flash kernels read rows without looking at the last stride.
Tensor rows_of(const Tensor& tensor) { return tensor.stride(-1) == 1 ? tensor : tensor.contiguous(); }

std::tuple<Tensor, Tensor> attention_on_cpu(const Tensor& query, const Tensor& key, const Tensor& value,
                                            const MaybeTensor& bias, bool is_causal, std::optional<double> scale) {
  return at::_scaled_dot_product_flash_attention_for_cpu(rows_of(query), rows_of(key), rows_of(value), 0, is_causal,
                                                         bias, scale);
}

std::tuple<Tensor, Tensor, Tensor> attention_backward_on_cpu(const Tensor& grad, const Tensor& query, const Tensor& key,
                                                             const Tensor& value, const MaybeTensor& bias,
                                                             const Tensor& out, const Tensor& logsumexp, bool is_causal,
                                                             std::optional<double> scale) {
  return at::_scaled_dot_product_flash_attention_for_cpu_backward(
      rows_of(grad), rows_of(query), rows_of(key), rows_of(value), rows_of(out), logsumexp, 0, is_causal, bias, scale);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tutti, m) {
  m.def(
      "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var, "
      "float momentum, float eps) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      everywhere(batch_norm));
  m.def(
      "attention(Tensor query, Tensor key, Tensor value, Tensor? bias, bool is_causal, float? scale) "
      "-> (Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, attention_on_cpu));
  m.def(
      "attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor out, "
      "Tensor logsumexp, bool is_causal, float? scale) -> (Tensor, Tensor, Tensor)",
      torch::dispatch(c10::DispatchKey::CPU, attention_backward_on_cpu));
}

}  // namespace tutti
