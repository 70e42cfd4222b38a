// What the guards of all ops are made of. `guards.cpp` says why there are guards.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "runtime/gpu/call.h"

namespace tutti {

template <typename T>
struct Range {
  T least;
  T most;
  /// It is allowed besides.
  std::optional<T> exception{};
};

inline Range<int64_t> below(int64_t size) { return {0, size - 1}; }

/// The message for a bad index.
using Complaint = std::function<std::string(int64_t)>;

/// The indices, clamped in one kernel. An exception outside the range becomes the range's neighbour. The node fails,
/// later, if any other is outside it.
at::Tensor harmless(const DeviceCall& call, const at::Tensor& indices, Range<int64_t> range, Complaint complain);

/// Calls the op with its argument `indices` made harmless.
Results run_with(DeviceCall& call, const char* indices, Range<int64_t> range, Complaint complain);

}  // namespace tutti
