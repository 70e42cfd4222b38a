#include "runtime/boxed.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ScalarOps.h>

#include <algorithm>
#include <random>
#include <utility>

#include "runtime/norm_statistics.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

constexpr size_t kNegligibleBytes = 64;

c10::IValue list_of(const c10::Argument& argument, const Operands& operands, std::span<const at::Tensor> inputs) {
  if (*argument.type() == *c10::ListType::ofOptionalTensors()) {
    c10::List<std::optional<at::Tensor>> list;
    for (const Operand operand : operands) {
      list.push_back(operand.index < 0 ? std::nullopt : std::optional(inputs[operand.index]));
    }
    return list;
  }
  c10::List<at::Tensor> list;
  for (const Operand operand : operands) list.push_back(operand.index < 0 ? at::Tensor() : inputs[operand.index]);
  return list;
}

/// None for an argument that is not constant.
std::optional<c10::IValue> constant_of(const c10::Argument& argument, const ArgValue& value) {
  return std::visit(
      [&]<typename T>(const T& held) -> std::optional<c10::IValue> {
        if constexpr (std::is_same_v<T, std::monostate>) {
          return argument.type()->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
        } else if constexpr (std::is_same_v<T, std::vector<bool>>) {
          c10::List<bool> list;
          for (const bool flag : held) list.push_back(flag);
          return list;
        } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string> || std::is_same_v<T, Ints> ||
                             std::is_same_v<T, std::vector<double>>) {
          return c10::IValue(held);
        } else {
          return std::nullopt;
        }
      },
      value);
}

/// ATen's own seeding uses only 32 bits, so that two of a long run's ops would often draw the same numbers.
at::Generator seeded_generator(uint64_t seed) {
  at::Generator generator = at::detail::createCPUGenerator(seed);
  auto* const impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl->engine();
  at::mt19937_data_pod data = engine.data();
  std::seed_seq{seed & 0xFFFFFFFF, seed >> 32}.generate(data.state_.begin(), data.state_.end());
  engine.set_data(data);
  impl->set_engine(engine);
  return generator;
}

}  // namespace

c10::OperatorHandle find_op(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
}

std::string name_of(const c10::FunctionSchema& schema) {
  return schema.overload_name().empty() ? schema.name() : schema.name() + "." + schema.overload_name();
}

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType || std::ranges::any_of(type->containedTypes(), holds_tensors);
}

std::vector<size_t> written_arguments(const c10::FunctionSchema& schema) {
  const bool hides_writes = schema.name() == "aten::batch_norm_update_stats";
  std::vector<size_t> written;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if ((argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
        (hides_writes && argument.name().starts_with("running_"))) {
      written.push_back(i);
    }
  }
  return written;
}

c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

c10::IValue argument_for(const Slot& slot, const Number& number) {
  if (slot.form == Slot::Form::kScalar) return to_aten(number);
  if (slot.form == Slot::Form::kGenerator) return seeded_generator(std::get<uint64_t>(number));
  at::Tensor tensor = at::detail::scalar_tensor_static(to_aten(number), to_aten(slot.dtype), at::kCPU);
  if (slot.form == Slot::Form::kWrappedNumber) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

std::vector<at::Tensor> call_purely(const c10::OperatorHandle& op, std::span<const size_t> written,
                                    torch::jit::Stack& stack) {
  // Holding the storages keeps a result from being given the address of one that has just been freed.
  c10::SmallVector<c10::Storage, 8> in_use;
  for (const c10::IValue& argument : stack) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (tensor.defined() && tensor.has_storage()) in_use.push_back(tensor.storage());
    });
  }
  std::vector<at::Tensor> outputs;
  for (const size_t position : written) {
    stack[position] =
        map_tensors(stack[position], [&](const at::Tensor& old) { return outputs.emplace_back(old.clone()); });
  }
  if (!call_with_float_statistics(op, stack)) op.callBoxed(stack);

  const auto& returns = op.schema().returns();
  for (size_t i = 0; i < returns.size(); ++i) {
    if (returns[i].alias_info() != nullptr || !holds_tensors(returns[i].type())) continue;
    for_each_tensor(stack[i], [&](const at::Tensor& result) { outputs.push_back(result); });
  }
  for (at::Tensor& output : outputs) {
    if (!output.defined() || !output.has_storage() || output.is_nested() || output.is_quantized()) continue;
    const auto shared = [&](const c10::Storage& storage) { return storage.is_alias_of(output.storage()); };
    // A loss comes in the memory of all its terms, which it would keep.
    const bool has_slack = output.storage().nbytes() > 2 * output.nbytes() + kNegligibleBytes;
    if (has_slack || output.is_conj() || output.is_neg() || output._is_zerotensor() ||
        !output.is_non_overlapping_and_dense() || std::ranges::any_of(in_use, shared)) {
      output = output.clone();
    }
    in_use.push_back(output.storage());
  }
  return outputs;
}

BoxedCall::BoxedCall(const Node& node) : op_(find_op(node.op.name())), written_(written_arguments(op_.schema())) {
  for (const c10::Argument& argument : op_.schema().arguments()) {
    const auto given = std::ranges::find(node.args, argument.name(), &Arg::name);
    if (given == node.args.end()) {
      constants_.push_back(argument.default_value().value_or(c10::IValue()));
    } else if (auto constant = constant_of(argument, given->value)) {
      constants_.push_back(std::move(*constant));
    } else {
      holes_.emplace_back(constants_.size(), given->value);
      constants_.emplace_back();
    }
  }
}

torch::jit::Stack BoxedCall::stack_for(std::span<const at::Tensor> inputs, std::span<const Number> numbers) const {
  torch::jit::Stack stack = constants_;
  for (const auto& [position, value] : holes_) {
    if (const auto* operand = std::get_if<Operand>(&value)) {
      stack[position] = inputs[operand->index];
    } else if (const auto* slot = std::get_if<Slot>(&value)) {
      stack[position] = argument_for(*slot, numbers[slot->index]);
    } else {
      stack[position] = list_of(op_.schema().arguments()[position], std::get<Operands>(value), inputs);
    }
  }
  return stack;
}

std::vector<at::Tensor> BoxedCall::operator()(std::span<const at::Tensor> inputs,
                                              std::span<const Number> numbers) const {
  torch::jit::Stack stack = stack_for(inputs, numbers);
  return call_purely(op_, written_, stack);
}

}  // namespace tutti
