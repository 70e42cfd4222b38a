// Calls any op of the dispatcher as a pure function.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace tutti {

/// The op that a node names.
c10::OperatorHandle find_op(const std::string& name);

/// `aten::add.Tensor`
std::string name_of(const c10::FunctionSchema& schema);

/// Whether the type is a tensor, an optional one, or a list of either.
bool holds_tensors(const c10::TypePtr& type);

/// The positions of the arguments that an op writes to, whether or not its schema admits it.
std::vector<size_t> written_arguments(const c10::FunctionSchema& schema);

/// Calls `action` with each tensor in a value: the value itself, or the elements of a list. `None` gives an undefined
/// one.
template <typename Action>
void for_each_tensor(const c10::IValue& value, Action action) {
  if (value.isTensor()) {
    action(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const c10::IValue& element : value.toListRef()) for_each_tensor(element, action);
  } else if (value.isNone()) {
    action(at::Tensor());
  }
}

/// The value with each defined tensor in it replaced by `change(tensor)`. A list is copied, never changed.
c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change);

/// The argument that a slot stands for.
c10::IValue argument_for(const Slot& slot, const Number& number);

/// Runs the op on `stack`, which then holds its returns, and leaves the tensors that were on it unchanged. Returns
/// what `Node::outputs` lists: the new values of the `written` arguments, then the fresh results. None of those
/// shares memory with an argument or with another.
std::vector<at::Tensor> call_purely(const c10::OperatorHandle& op, std::span<const size_t> written,
                                    torch::jit::Stack& stack);

/// A node with its op looked up and its constant arguments boxed. Any thread may call it.
class BoxedCall {
 public:
  explicit BoxedCall(const Node& node);

  std::vector<at::Tensor> operator()(std::span<const at::Tensor> inputs, std::span<const Number> numbers) const;

  /// The op's arguments.
  torch::jit::Stack stack_for(std::span<const at::Tensor> inputs, std::span<const Number> numbers) const;

 private:
  c10::OperatorHandle op_;
  std::vector<size_t> written_;
  torch::jit::Stack constants_;
  /// The arguments that differ from call to call, by position.
  std::vector<std::pair<size_t, ArgValue>> holes_;
};

}  // namespace tutti
