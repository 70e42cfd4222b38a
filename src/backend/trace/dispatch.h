// Where every op on tutti's tensors arrives.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tutti {

/// A boxed kernel. It records the op if the types of its results are known, from a rule or from an earlier call.
/// Otherwise it runs the op at once, whole, which also lets the stock kernel raise its own error at the user's line.
void dispatch(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace tutti
