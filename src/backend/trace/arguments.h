// One call's arguments, sorted into tensors, numbers and constants.
#pragma once

#include <c10/util/SmallVector.h>

#include <span>

#include "backend/trace/op_info.h"
#include "ir/key.h"

namespace tutti {

/// It points into the stack, which must outlive it. It holds no tensor itself.
class Arguments {
 public:
  /// Throws if the call mixes devices. Draws from the generator if the op is random.
  Arguments(const OpInfo& info, std::span<c10::IValue> values);

  const OpInfo& info() const { return info_; }
  std::span<c10::IValue> values() const { return values_; }

  /// The tutti tensors, in order.
  std::span<const at::Tensor* const> tensors() const { return {tensors_.data(), tensors_.size()}; }

  /// The tensors that the op writes to, in order.
  std::span<const at::Tensor* const> targets() const { return {targets_.data(), targets_.size()}; }

  const c10::SmallVector<Number, 2>& numbers() const { return numbers_; }

  /// False if a node cannot hold some argument.
  bool recordable() const { return recordable_; }

  /// The same for all calls that have the same node and the same types of results.
  const Key& key() const { return key_; }

  /// The node that calls `op` with as many of the arguments as that takes. Its `inputs` count from 0.
  Node node_for(const c10::OperatorHandle& op) const;

  /// What the CPU's kernel is to be given in place of the generator.
  c10::IValue generator() const;

 private:
  void add_tensor(const at::Tensor& tensor, size_t position);
  void add_list(size_t position);
  void add_number(const at::Scalar& scalar);
  void add_constant(const c10::IValue& value);

  const OpInfo& info_;
  std::span<c10::IValue> values_;
  c10::SmallVector<const at::Tensor*, 8> tensors_;
  c10::SmallVector<const at::Tensor*, 2> targets_;
  c10::SmallVector<Number, 2> numbers_;
  uint64_t seed_ = 0;
  bool recordable_ = true;
  Key key_;
};

bool is_generator(const c10::Argument& argument);

}  // namespace tutti
