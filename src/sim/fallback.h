// Any op, run by its CPU kernel under CUDA's rules.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tutti::sim {

/// A boxed kernel. Any thread may call it.
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace tutti::sim
