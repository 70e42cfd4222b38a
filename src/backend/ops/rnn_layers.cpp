// `nn.LSTM`, `nn.GRU` and `nn.RNN`: as nodes where a library has kernels for them or their steps are small, and
// otherwise as ATen decomposes them.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "backend/device/context.h"
#include "backend/ops/rnn_node.h"
#include "backend/ops/transfer.h"
#include "runtime/host.h"

namespace tutti {
namespace {

using at::Tensor;
using torch::jit::Stack;

/// A call of one of ATen's ops, with the steps outermost.
struct RnnCall {
  RnnOperands all;
  int64_t layers = 0;
  bool has_biases = false;
  double dropout = 0;
  bool batch_first = false;

  std::vector<Tensor*> tensors() {
    std::vector found{&all.input, &all.hx};
    if (all.mode == RnnMode::kLstm) found.push_back(&all.cx);
    for (Tensor& weight : all.weights) found.push_back(&weight);
    return found;
  }
};

/// A node has no forward derivative and no batching rule, and a dispatch mode would not see it.
bool is_ordinary(const Tensor* tensor) {
  return is_tutti(*tensor) && !at::isTensorSubclassLike(*tensor) && !tensor->is_nested() && tensor->numel() > 0 &&
         !tensor->_fw_grad(0).defined();
}

/// None if it is not for a node.
std::optional<RnnCall> read_rnn_call(RnnMode mode, const c10::FunctionSchema& schema, std::span<c10::IValue> values) {
  const auto value = [&](const char* name) -> const c10::IValue& {
    return values[schema.argumentIndexWithName(name).value()];
  };
  const bool packed = schema.overload_name() == "data";
  const std::vector states =
      mode == RnnMode::kLstm ? value("hx").toTensorVector() : std::vector{value("hx").toTensor(), Tensor()};
  if (states.size() != 2) return std::nullopt;
  RnnCall call{.all = {values.front().toTensor(), states[0], states[1], value("params").toTensorVector(), mode,
                       value("bidirectional").toBool()},
               .layers = value("num_layers").toInt(),
               .has_biases = value("has_biases").toBool(),
               .dropout = value("train").toBool() ? value("dropout").toDouble() : 0,
               .batch_first = !packed && value("batch_first").toBool()};
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode) ||
      !std::ranges::all_of(call.tensors(), is_ordinary) || call.all.input.dim() != (packed ? 2 : 3)) {
    return std::nullopt;
  }
  if (packed) {
    const Tensor& sizes = value("batch_sizes").toTensor();
    if (!sizes.is_cpu() || sizes.scalar_type() != at::kLong || !sizes.is_contiguous() || sizes.numel() == 0)
      return std::nullopt;
    call.all.batch_sizes.assign(sizes.const_data_ptr<int64_t>(), sizes.const_data_ptr<int64_t>() + sizes.numel());
  }
  if (call.batch_first) call.all.input = call.all.input.transpose(0, 1);
  return call;
}

/// The libraries take the sizes on trust. ATen's decomposition says what is wrong with them.
bool sizes_agree(const RnnCall& call) {
  const RnnOperands& all = call.all;
  const Ints& counts = all.batch_sizes;
  if (all.hx.dim() != 3 || (all.cx.defined() && all.cx.dim() != 3) ||
      all.hx.size(0) != call.layers * all.directions() ||
      all.hx.size(1) != (counts.empty() ? all.input.size(1) : counts.front()) ||
      (all.cx.defined() &&
       (all.cx.sizes().slice(0, 2) != all.hx.sizes().slice(0, 2) || all.cx.size(2) < all.hx.size(2)))) {
    return false;
  }
  if (!counts.empty() && (!std::ranges::is_sorted(counts, std::greater()) || counts.back() < 1 ||
                          std::reduce(counts.begin(), counts.end()) != all.input.size(0))) {
    return false;
  }
  const int64_t gates = gates_of(all.mode) * all.hidden_size();
  const int64_t width = all.hx.size(2);
  std::vector<Shape> expected;
  for (int64_t cell = 0; cell < all.hx.size(0); ++cell) {
    expected.push_back({gates, cell < all.directions() ? all.input.size(-1) : width * all.directions()});
    expected.push_back({gates, width});
    if (call.has_biases) expected.insert(expected.end(), 2, Shape{gates});
    if (width != all.hidden_size()) expected.push_back({width, all.hidden_size()});
  }
  return std::ranges::equal(all.weights, expected,
                            [](const Tensor& weight, const Shape& sizes) { return weight.sizes().equals(sizes); });
}

bool has_cudnn(const Hardware& hardware, at::ScalarType dtype) {
  if (!at::globalContext().userEnabledCuDNN() ||
      (dtype != at::kFloat && dtype != at::kDouble && dtype != at::kHalf && dtype != at::kBFloat16)) {
    return false;
  }
  for (int device = 0; device < hardware.size(); ++device) {
    if (!hardware.cluster().devices[device].accelerator) return false;
    if (!hardware.is_local(device) || !hardware.device(device).place().is_cuda()) continue;
    const at::CUDAHooksInterface& cuda = at::detail::getCUDAHooks();
    if (!cuda.hasCuDNN()) return false;
    if (dtype != at::kBFloat16) continue;
    const c10::DeviceGuard asked(hardware.device(device).place());
    if (!cuda.supportsBFloat16RNNWithCuDNN()) return false;
  }
  return true;
}

/// As in stock PyTorch, a CPU has a library's kernel only for a plain LSTM. Any other is a node if its steps are so
/// small that recording and planning each would take longer than running it.
bool is_cpu_node(const Hardware& hardware, const RnnOperands& all, at::ScalarType dtype) {
  constexpr int64_t kSmallStep = int64_t{1} << 21;
  if (std::ranges::any_of(hardware.cluster().devices, &Cluster::Device::accelerator)) return false;
  const bool fits_onednn =
      all.mode == RnnMode::kLstm && dtype == at::kFloat && !all.has_projections() && all.batch_sizes.empty();
  if (fits_onednn) return at::hasMKLDNN() && at::globalContext().userEnabledMkldnn();
  return (dtype == at::kFloat || dtype == at::kDouble) &&
         all.hx.size(1) * all.hidden_size() * all.hidden_size() <= kSmallStep;
}

/// Some of the cells, of which each layer has one for each direction.
RnnOperands cells_of(const RnnOperands& all, int64_t first, int64_t count, const Tensor& input) {
  const auto weights = all.weights.begin() + first * all.weights_per_cell();
  return {.input = input,
          .hx = all.hx.narrow(0, first, count),
          .cx = all.cx.defined() ? all.cx.narrow(0, first, count) : Tensor(),
          .weights = {weights, weights + count * all.weights_per_cell()},
          .mode = all.mode,
          .bidirectional = count == 2,
          .reverse = first % all.directions() == 1,
          .batch_sizes = all.batch_sizes};
}

/// A node for each layer or, on a CPU, for each of its directions.
RnnResults record_by_layers(const RnnCall& call, int64_t cells_per_node) {
  const RnnOperands& all = call.all;
  const auto join = [](const std::vector<Tensor>& parts, int64_t dim) {
    return parts.size() == 1 || !parts.front().defined() ? parts.front() : at::cat(parts, dim);
  };
  std::vector<Tensor> hy;
  std::vector<Tensor> cy;
  Tensor input = all.input;
  for (int64_t layer = 0; layer < call.layers; ++layer) {
    if (layer > 0 && call.dropout != 0) input = at::dropout(input, call.dropout, true);
    std::vector<Tensor> outputs;
    for (int64_t direction = 0; direction < all.directions(); direction += cells_per_node) {
      const RnnResults results = record_rnn(cells_of(all, layer * all.directions() + direction, cells_per_node, input));
      outputs.push_back(results.output);
      hy.push_back(results.hy);
      cy.push_back(results.cy);
    }
    input = join(outputs, -1);
  }
  return {input, join(hy, 0), join(cy, 0)};
}

std::optional<RnnResults> record_as_nodes(RnnCall& call) {
  constexpr auto kType = c10::DeviceType::PrivateUse1;
  const bool casts = at::autocast::is_autocast_enabled(kType) && call.all.input.scalar_type() != at::kDouble;
  const at::ScalarType dtype = casts ? at::autocast::get_autocast_dtype(kType) : call.all.input.scalar_type();
  const auto gets_dtype = [&](const Tensor* tensor) {
    return tensor->scalar_type() == dtype || (casts && at::autocast::is_eligible(*tensor, kType));
  };
  if (!sizes_agree(call) || !std::ranges::all_of(call.tensors(), gets_dtype)) return std::nullopt;
  const std::shared_ptr<Pool> pool = translating_errors([] { return Context::get().pool(); });
  const bool by_cudnn = has_cudnn(pool->hardware(), dtype);
  if (!by_cudnn && !is_cpu_node(pool->hardware(), call.all, dtype)) return std::nullopt;

  for (Tensor* tensor : call.tensors()) {
    if (casts) *tensor = at::autocast::cached_cast(dtype, *tensor, kType);
  }
  const c10::impl::ExcludeDispatchKeyGuard already_cast(c10::DispatchKey::AutocastPrivateUse1);
  // cuDNN overlaps the layers of one call. With several devices, a pipeline may want to part them.
  const bool as_one = by_cudnn && (call.layers == 1 || (call.dropout == 0 && pool->hardware().size() == 1));
  return as_one ? record_rnn(call.all) : record_by_layers(call, by_cudnn ? call.all.directions() : 1);
}

template <RnnMode kMode>
void recurrent_layers(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  std::optional<RnnCall> call = read_rnn_call(kMode, op.schema(), std::span(*stack).last(count));
  const std::optional<RnnResults> results = call ? record_as_nodes(*call) : std::nullopt;
  if (!results) return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  torch::jit::drop(*stack, count);
  torch::jit::push(*stack, call->batch_first ? results->output.transpose(0, 1) : results->output, results->hy);
  if (kMode == RnnMode::kLstm) stack->emplace_back(results->cy);
}

template <RnnMode kMode>
void register_mode(torch::Library& m, const std::string& name) {
  for (const char* overload : {".input", ".data"})
    m.impl((name + overload).c_str(), torch::CppFunction::makeFromBoxedFunction<recurrent_layers<kMode>>());
}

void register_layers(torch::Library& m) {
  register_mode<RnnMode::kRelu>(m, "rnn_relu");
  register_mode<RnnMode::kTanh>(m, "rnn_tanh");
  register_mode<RnnMode::kLstm>(m, "lstm");
  register_mode<RnnMode::kGru>(m, "gru");
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_layers(m); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_layers(m); }

}  // namespace tutti
