// `embedding_bag` and `ctc_loss`, recorded as tutti's own nodes.
#include <ATen/ops/tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

#include "backend/ops/transfer.h"
#include "backend/trace/dispatch.h"
#include "runtime/boxed.h"

namespace tutti {
namespace {

using at::Tensor;
using torch::jit::Stack;

template <bool kForBackward>
void record_bags(const c10::OperatorHandle& op, Stack* stack) {
  static const c10::OperatorHandle own = find_op("tutti::embedding_bag");
  const auto given = std::span(*stack).last(op.schema().arguments().size());
  Stack arguments;
  for (const c10::Argument& argument : own.schema().arguments()) {
    const std::optional<int> position = op.schema().argumentIndexWithName(argument.name());
    arguments.push_back(position ? given[*position] : c10::IValue(kForBackward));
  }
  if (arguments[1].toTensor().numel() == 0 || arguments[2].toTensor().numel() <= (arguments[5].toBool() ? 1 : 0))
    return dispatch(op, stack);
  dispatch(own, &arguments);
  torch::jit::drop(*stack, given.size());
  stack->insert(stack->end(), arguments.begin(), arguments.end());
}

/// The two lists of lengths become one tensor, so that new lengths need no new plan and are split with the batch.
/// Targets that are joined end to end have no dimension for the batch, and keep ATen's op.
template <bool kBackward>
void record_ctc_loss(const c10::OperatorHandle& op, Stack* stack) {
  static const c10::OperatorHandle own = find_op(kBackward ? "tutti::ctc_loss_backward" : "tutti::ctc_loss");
  const auto given = std::span(*stack).last(op.schema().arguments().size()).subspan(kBackward ? 1 : 0);
  const Tensor& scores = given[0].toTensor();
  const Tensor& targets = given[1].toTensor();
  const std::array lengths{given[2].toIntVector(), given[3].toIntVector()};
  const auto fit = [&](const Ints& each, int64_t most) {
    return std::ssize(each) == scores.size(1) && std::ranges::min(each) >= 0 && std::ranges::max(each) <= most;
  };
  if (!is_tutti(scores) || !is_tutti(targets) || scores.dim() != 3 || targets.dim() != 2 || scores.numel() == 0 ||
      targets.numel() == 0 || !fit(lengths[0], scores.size(0)) || !fit(lengths[1], targets.size(1))) {
    return dispatch(op, stack);
  }
  Ints both;
  for (size_t sample = 0; sample < lengths[0].size(); ++sample)
    both.insert(both.end(), {lengths[0][sample], lengths[1][sample]});
  given[2] = at::tensor(both, at::kLong).view({-1, 2}).to(scores.device());
  stack->erase(stack->end() - std::ssize(given) + 3);
  dispatch(own, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_embedding_bag", torch::CppFunction::makeFromBoxedFunction<record_bags<true>>());
  m.impl("_embedding_bag_forward_only", torch::CppFunction::makeFromBoxedFunction<record_bags<false>>());
  m.impl("_ctc_loss", torch::CppFunction::makeFromBoxedFunction<record_ctc_loss<false>>());
  m.impl("_ctc_loss_backward", torch::CppFunction::makeFromBoxedFunction<record_ctc_loss<true>>());
}

}  // namespace tutti
