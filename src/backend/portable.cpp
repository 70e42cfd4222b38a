#include "backend/portable.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <torch/library.h>

#include "backend/access.h"
#include "backend/dispatch.h"
#include "backend/transfer.h"
#include "runtime/boxed.h"
#include "runtime/host.h"

namespace tutti {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using torch::jit::Stack;

Stack record(const c10::OperatorHandle& op, Stack stack) {
  dispatch(op, &stack);
  return stack;
}

/// As a copy, from a tensor that is about to be dropped, so that no node is needed.
void hand_over(const Tensor& from, const Tensor& to) {
  Recorder::get().record(std::array{&from}, [&](Recording& recording) {
    ValueRef value = read(recording, from);
    value->in_storage = false;
    write(recording, to, std::move(value));
  });
}

/// ATen's op writes the running statistics, though its schema says that it doesn't.
void batch_norm(const c10::OperatorHandle& op, Stack* stack) {
  static const c10::OperatorHandle training = find_op("tutti::batch_norm");
  constexpr size_t kRunningMean = 3;
  constexpr size_t kTraining = 5;
  constexpr size_t kArguments = 8;
  if (!torch::jit::peek(*stack, kTraining, kArguments).toBool()) return dispatch(op, stack);

  const Stack given = torch::jit::pop(*stack, kArguments);
  Stack arguments = given;
  arguments.erase(arguments.begin() + kTraining);
  const Stack results = record(training, std::move(arguments));
  for (size_t i = kRunningMean; i < results.size(); ++i) {
    if (results[i].toTensor().defined())
      translating_errors([&] { hand_over(results[i].toTensor(), given[i].toTensor()); });
  }
  stack->insert(stack->end(), results.begin(), results.begin() + kRunningMean);
}

/// Attention stays one op wherever the CPU has a fused kernel for it, and is decomposed by ATen elsewhere.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask,
                         double dropout, bool is_causal, std::optional<double> scale, bool grouped) {
  const auto choice = static_cast<at::SDPBackend>(
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, is_causal, scale, grouped));
  return static_cast<int64_t>(choice == at::SDPBackend::flash_attention ? at::SDPBackend::overrideable : choice);
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& bias, double dropout,
    bool is_causal, bool /*return_debug_mask*/, std::optional<double> scale) {
  static const c10::OperatorHandle op = find_op("tutti::attention");
  TORCH_CHECK(dropout == 0, "tutti's fused attention has no dropout. Call scaled_dot_product_attention.");
  const Stack results = record(op, {query, key, value, bias, is_causal, scale});
  const Tensor unused = blank({0}, {1}, at::kLong);
  return {results[0].toTensor(), results[1].toTensor(), {}, {}, query.size(2), key.size(2), unused, unused, {}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_backward(
    const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias,
    std::array<bool, 4> /*wanted*/, const Tensor& out, const Tensor& logsumexp, const Tensor& /*cum_seq_q*/,
    const Tensor& /*cum_seq_k*/, int64_t /*max_q*/, int64_t /*max_k*/, double /*dropout*/, bool is_causal,
    const Tensor& /*seed*/, const Tensor& /*offset*/, std::optional<double> scale) {
  static const c10::OperatorHandle op = find_op("tutti::attention_backward");
  if (!grad.defined()) return {};
  const Stack results = record(op, {grad, query, key, value, bias.defined() ? c10::IValue(bias) : c10::IValue(), out,
                                    logsumexp, is_causal, scale});
  return {results[0].toTensor(), results[1].toTensor(), results[2].toTensor(), {}};
}

}  // namespace

void register_portable_ops(torch::Library& m) {
  m.impl("native_batch_norm", torch::CppFunction::makeFromBoxedFunction<batch_norm>());
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  m.impl("_fused_sdp_choice", TORCH_FN(choose_attention));
  m.impl("_scaled_dot_product_fused_attention_overrideable", TORCH_FN(attention));
  m.impl("_scaled_dot_product_fused_attention_overrideable_backward", TORCH_FN(attention_backward));
}

}  // namespace tutti
