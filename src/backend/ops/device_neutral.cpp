#include "backend/ops/device_neutral.h"

#include <torch/library.h>

#include <algorithm>
#include <span>

#include "backend/ops/transfer.h"
#include "backend/trace/access.h"
#include "backend/trace/dispatch.h"
#include "runtime/boxed.h"
#include "runtime/host.h"

namespace tutti {
namespace {

using at::Tensor;
using torch::jit::Stack;

Stack record(const c10::OperatorHandle& op, Stack stack) {
  dispatch(op, &stack);
  return stack;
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

/// Every kind of device keeps this norm's statistics in the dtype of its parameters. On a GPU, float32 costs a wider
/// copy of the input, which is worth it only for a backward pass.
void group_norm(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  const Tensor input = arguments[0].toTensor();
  const auto is_tracked = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().requires_grad(); };
  if (at::isReducedFloatingType(input.scalar_type()) && at::GradMode::is_enabled() &&
      std::ranges::any_of(arguments, is_tracked)) {
    for (c10::IValue& parameter : arguments.subspan(1, 2)) {
      parameter = map_tensors(parameter, [&](const Tensor& tensor) {
        return tensor.dtype() == input.dtype() ? tensor.to(at::kFloat) : tensor;
      });
    }
    if (!arguments[1].isTensor() || !arguments[1].toTensor().defined())
      arguments[1] = input.new_ones({arguments[4].toInt()}, at::kFloat);
  }
  dispatch(op, stack);
}

}  // namespace

void register_device_neutral_ops(torch::Library& m) {
  m.impl("native_batch_norm", torch::CppFunction::makeFromBoxedFunction<batch_norm>());
  m.impl("native_group_norm", torch::CppFunction::makeFromBoxedFunction<group_norm>());
}

}  // namespace tutti
