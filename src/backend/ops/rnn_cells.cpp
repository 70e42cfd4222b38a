// The cells of LSTM and GRU. ATen sends them to any outside device as fused ops for which the CPU has no kernel.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace tutti {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

Tensor biased(const Tensor& gates, const MaybeTensor& bias) {
  return bias && bias->defined() ? gates.add(*bias) : gates;
}

/// What the fused ops would keep for their backward ops, which are never called.
Tensor no_workspace(const Tensor& state) { return state.new_empty({0}); }

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cx,
                                             const MaybeTensor& input_bias, const MaybeTensor& hidden_bias) {
  const auto gates = biased(input_gates, input_bias).add(biased(hidden_gates, hidden_bias)).unsafe_chunk(4, 1);
  TORCH_CHECK(gates.size() == 4, "an LSTM cell has four gates, but got a tensor of size ", input_gates.sizes());
  const Tensor cy = gates[1].sigmoid().mul(cx).add(gates[0].sigmoid().mul(gates[2].tanh()));
  return {gates[3].sigmoid().mul(cy.tanh()), cy, no_workspace(cx)};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hx,
                                    const MaybeTensor& input_bias, const MaybeTensor& hidden_bias) {
  const auto input = biased(input_gates, input_bias).unsafe_chunk(3, 1);
  const auto hidden = biased(hidden_gates, hidden_bias).unsafe_chunk(3, 1);
  TORCH_CHECK(input.size() == 3 && hidden.size() == 3, "a GRU cell has three gates, but got tensors of sizes ",
              input_gates.sizes(), " and ", hidden_gates.sizes());
  const Tensor reset = input[0].add(hidden[0]).sigmoid();
  const Tensor keep = input[1].add(hidden[1]).sigmoid();
  const Tensor candidate = input[2].add(hidden[2].mul(reset)).tanh();
  return {hx.sub(candidate).mul(keep).add(candidate), no_workspace(hx)};
}

void register_cells(torch::Library& m) {
  m.impl("_thnn_fused_lstm_cell", lstm_cell);
  m.impl("_thnn_fused_gru_cell", gru_cell);
}

}  // namespace

// Decomposed above autograd, as on the CPU, the cells have derivatives of every order and in both modes.
TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_cells(m); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_cells(m); }

}  // namespace tutti
