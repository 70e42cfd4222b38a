#include "backend/ops/rnn_node.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/gru_native.h>
#include <ATen/ops/lstm_native.h>
#include <ATen/ops/rnn_relu_native.h>
#include <ATen/ops/rnn_tanh_native.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "backend/trace/dispatch.h"
#include "runtime/boxed.h"

namespace tutti {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

c10::IValue or_none(const Tensor& tensor) { return tensor.defined() ? c10::IValue(tensor) : c10::IValue(); }

void push_operands(Stack& stack, const RnnOperands& all) {
  torch::jit::push(stack, all.input, all.hx, or_none(all.cx), all.weights, static_cast<int64_t>(all.mode),
                   all.bidirectional, all.reverse, all.batch_sizes);
}

/// The input, the states that there are, and the weights.
variable_list tensors_in(const RnnOperands& all) {
  variable_list tensors{all.input, all.hx};
  if (all.cx.defined()) tensors.push_back(all.cx);
  tensors.insert(tensors.end(), all.weights.begin(), all.weights.end());
  return tensors;
}

variable_list tensors_in(const RnnResults& results) {
  variable_list tensors{results.output, results.hy};
  if (results.cy.defined()) tensors.push_back(results.cy);
  return tensors;
}

/// `arguments` are those of ATen's op for this mode, padded or packed.
RnnResults call_decomposed(RnnMode mode, const auto&... arguments) {
  const auto [output, hy] = [&] {
    if (mode == RnnMode::kGru) return at::native::gru(arguments...);
    return mode == RnnMode::kTanh ? at::native::rnn_tanh(arguments...) : at::native::rnn_relu(arguments...);
  }();
  return {output, hy, {}};
}

/// As ATen does it, step by step.
RnnResults decomposed(const RnnOperands& all) {
  const Tensor input = all.reverse ? all.input.flip(0) : all.input;
  const Tensor sizes = at::tensor(all.batch_sizes, at::kLong);
  const auto& weights = all.weights;
  const bool biased = all.has_biases();
  const bool both = all.bidirectional;
  RnnResults results;
  if (all.mode == RnnMode::kLstm) {
    std::tie(results.output, results.hy, results.cy) =
        all.batch_sizes.empty()
            ? at::native::lstm(input, {all.hx, all.cx}, weights, biased, all.layers(), 0, true, both, false)
            : at::native::lstm(input, sizes, {all.hx, all.cx}, weights, biased, all.layers(), 0, true, both);
  } else if (all.batch_sizes.empty()) {
    results = call_decomposed(all.mode, input, all.hx, weights, biased, all.layers(), 0.0, true, both, false);
  } else {
    results = call_decomposed(all.mode, input, sizes, all.hx, weights, biased, all.layers(), 0.0, true, both);
  }
  if (all.reverse) results.output = results.output.flip(0);
  return results;
}

/// For a backward pass that is itself differentiated or vectorized, which the libraries' kernels cannot be.
variable_list gradients_by_autograd(RnnOperands all, const variable_list& grads) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode tracked(true);
  const c10::impl::ExcludeDispatchKeyGuard as_recorded(c10::DispatchKey::AutocastPrivateUse1);
  // One operand may have been computed from another, and that path is not this node's.
  for (Tensor* tensor : {&all.input, &all.hx, &all.cx}) {
    if (tensor->defined()) *tensor = tensor->alias();
  }
  for (Tensor& weight : all.weights) weight = weight.alias();

  const variable_list results = tensors_in(decomposed(all));
  variable_list outputs;
  variable_list given;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!grads[i].defined() || !results[i].requires_grad()) continue;
    outputs.push_back(results[i]);
    given.push_back(grads[i]);
  }
  variable_list gradients = tensors_in(all);
  variable_list inputs;
  std::ranges::copy_if(gradients, std::back_inserter(inputs), [](const Tensor& each) { return each.requires_grad(); });
  const variable_list found = outputs.empty()
                                  ? variable_list(inputs.size())
                                  : torch::autograd::grad(outputs, inputs, given, create_graph, create_graph, true);
  auto next = found.begin();
  for (Tensor& gradient : gradients) gradient = gradient.requires_grad() ? *next++ : Tensor();
  return gradients;
}

}  // namespace

/// Autograd names a node after this type.
struct Rnn : torch::autograd::Function<Rnn> {
  static variable_list forward(AutogradContext* context, at::TensorList tensors, const RnnOperands* all, bool train) {
    static const c10::OperatorHandle op = find_op("tutti::rnn");
    Stack stack;
    push_operands(stack, *all);
    stack.emplace_back(train);
    dispatch(op, &stack);
    variable_list saved = tensors.vec();
    saved.insert(saved.end(), {stack[0].toTensor(), stack[3].toTensor()});
    context->save_for_backward(std::move(saved));
    context->saved_data["options"] = c10::ivalue::Tuple::create(
        {static_cast<int64_t>(all->mode), all->bidirectional, all->reverse, all->batch_sizes});
    context->set_materialize_grads(false);
    return tensors_in(RnnResults{stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()});
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd's signature
  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const c10::OperatorHandle op = find_op("tutti::rnn_backward");
    const variable_list saved = context->get_saved_variables();
    const auto& options = context->saved_data["options"].toTupleRef().elements();
    const auto mode = static_cast<RnnMode>(options[0].toInt());
    const int64_t states = mode == RnnMode::kLstm ? 2 : 1;
    const RnnOperands all{.input = saved[0],
                          .hx = saved[1],
                          .cx = states == 2 ? saved[2] : Tensor(),
                          .weights = {saved.begin() + 1 + states, saved.end() - 2},
                          .mode = mode,
                          .bidirectional = options[1].toBool(),
                          .reverse = options[2].toBool(),
                          .batch_sizes = options[3].toIntVector()};
    const auto is_wrapped = [](const Tensor& grad) { return grad.defined() && at::isTensorSubclassLike(grad); };
    variable_list gradients;
    if (at::GradMode::is_enabled() || std::ranges::any_of(grads, is_wrapped)) {
      gradients = gradients_by_autograd(all, grads);
    } else {
      bool weight_grads = false;
      for (size_t i = 0; i < all.weights.size(); ++i) weight_grads |= context->needs_input_grad(1 + states + i);
      Stack stack{or_none(grads[0]), or_none(grads[1]), or_none(states == 2 ? grads[2] : Tensor())};
      stack.insert(stack.end(), saved.end() - 2, saved.end());
      push_operands(stack, all);
      stack.emplace_back(weight_grads);
      dispatch(op, &stack);
      gradients = tensors_in(
          RnnOperands{stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(), stack[3].toTensorVector()});
    }
    // One for each tensor, and for each of the other two arguments.
    gradients.resize(1 + states + all.weights.size() + 2);
    return gradients;
  }
};

RnnResults record_rnn(const RnnOperands& operands) {
  const variable_list tensors = tensors_in(operands);
  const bool train = at::GradMode::is_enabled() &&
                     std::ranges::any_of(tensors, [](const Tensor& tensor) { return tensor.requires_grad(); });
  const variable_list results = Rnn::apply(at::TensorList(tensors), &operands, train);
  return {results[0], results[1], operands.cx.defined() ? results[2] : Tensor()};
}

}  // namespace tutti
