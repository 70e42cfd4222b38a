#pragma once

#include <torch/library.h>

namespace tutti {

/// For `m.def`: a kernel that is written in ATen calls, and so serves every kind of device.
template <typename Function>
auto everywhere(Function function) {
  return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function);
}

}  // namespace tutti
