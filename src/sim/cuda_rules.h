// Where CUDA's ops differ from the CPU's, whose kernels sim runs. Any thread may call these.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

namespace tutti::sim {

/// Such as "aten::add.Tensor".
std::string full_name(const c10::OperatorHandle& op);

/// Whether it has a composite kernel, which a fallback cannot take the place of, and yet CUDA runs it whole.
bool hides_behind_composite(const c10::OperatorHandle& op);

// In the following, `arguments` are those of one call.

/// Throws `c10::NotImplementedError` for a call that CUDA has no kernel for, or that sim has none for.
void check_implemented(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Whether the call writes to the argument, even if the schema doesn't say so.
bool is_written(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, size_t index);

/// Whether the argument may be this CPU tensor, in a call on a device.
bool may_be_on_host(const c10::OperatorHandle& op, size_t index, const at::Tensor& tensor);

/// Whether the call waits for its stream, as it must to learn the size of its result.
bool synchronizes(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// 1, but for a `_foreach_` op on tensors that CUDA takes one by one.
int64_t launches_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

// These two replace CPU tensors among the arguments, and leave the tensors themselves alone.

/// A GPU divides an integer by zero without complaint.
void replace_zero_divisors(const c10::OperatorHandle& op, torch::jit::Stack& arguments);

/// Gives harmless values to the operands whose values CUDA checks with a device-side assert. False if there are none.
bool replace_asserted_values(const c10::OperatorHandle& op, torch::jit::Stack& arguments);

}  // namespace tutti::sim
