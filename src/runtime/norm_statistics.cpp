#include "runtime/norm_statistics.h"

#include <ATen/ops/ones.h>

#include <algorithm>
#include <array>

#include "ir/type.h"

namespace tutti {
namespace {

using at::Tensor;

struct NormOp {
  std::string_view name;
  /// The argument that holds a statistic, whose dtype then decides. Null for an op that makes them.
  const char* statistic;
  /// From this result on, each has the dtype of an argument, or without that is float.
  size_t first_result;
  std::array<const char*, 2> models;
};

const NormOp* find_norm(const c10::OperatorHandle& op) {
  static constexpr auto kNorms = std::to_array<NormOp>({
      {"aten::native_layer_norm", nullptr, 0, {}},
      {"aten::native_layer_norm_backward", "mean", 1, {"weight", "bias"}},
      {"aten::native_group_norm_backward", "mean", 1, {"weight", "weight"}},
      {"tutti::batch_norm", nullptr, 3, {"running_mean", "running_var"}},
      {"aten::native_batch_norm", "running_mean", 0, {}},
      {"aten::native_batch_norm_backward", "save_mean", 1, {"weight", "weight"}},
  });
  const auto* found = std::ranges::find(kNorms, op.schema().name(), &NormOp::name);
  return found == kNorms.end() || !op.schema().overload_name().empty() ? nullptr : found;
}

}  // namespace

bool call_with_float_statistics(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const NormOp* norm = find_norm(op);
  if (norm == nullptr) return false;
  const auto argument = [&](const char* name) {
    const std::optional<int> position = op.schema().argumentIndexWithName(name);
    return position ? &stack[*position] : nullptr;
  };
  const auto tensor = [&](const char* name) {
    const c10::IValue* value = argument(name);
    return value != nullptr && value->isTensor() ? value->toTensor() : Tensor();
  };
  const Tensor input = tensor("input");
  if (!input.is_cpu() || (input.scalar_type() != at::kHalf && input.scalar_type() != at::kBFloat16)) return false;
  if (norm->statistic != nullptr &&
      (!tensor(norm->statistic).defined() || tensor(norm->statistic).scalar_type() != at::kFloat)) {
    return false;
  }
  std::vector<at::ScalarType> dtypes;
  for (const char* name : norm->models) {
    if (name == nullptr) continue;
    const Tensor model = tensor(name).defined() ? tensor(name) : tensor("running_mean");
    dtypes.push_back(model.defined() ? model.scalar_type() : at::kFloat);
  }
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    const Tensor parameter = tensor(name);
    if (parameter.defined() && parameter.dtype() == input.dtype()) *argument(name) = parameter.to(at::kFloat);
  }
  if (!tensor("weight").defined()) {
    const c10::IValue* features = argument("normalized_shape");
    *argument("weight") = at::ones(features != nullptr ? features->toIntVector() : Ints{input.size(1)}, at::kFloat);
  }
  // This kernel would add up the parameters' gradients in the input's dtype.
  const bool widens_input =
      norm->name == "aten::native_layer_norm_backward" && tensor("grad_out").dtype() == input.dtype();
  for (const char* name : {"input", "grad_out"}) {
    if (widens_input) *argument(name) = tensor(name).to(at::kFloat);
  }
  op.callBoxed(stack);
  if (widens_input && stack.front().toTensor().defined())
    stack.front() = stack.front().toTensor().to(input.scalar_type());
  for (size_t i = 0; i < dtypes.size(); ++i) {
    c10::IValue& result = stack[norm->first_result + i];
    if (result.toTensor().defined()) result = result.toTensor().to(dtypes[i]);
  }
  return true;
}

}  // namespace tutti
