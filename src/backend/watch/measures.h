// How `watch` looks at a tensor. Taking a measure only records an op; reading it is left until that has long run.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>

#include "observe/health.h"

namespace tutti {

/// A measure is read this many steps after it was taken, when the read neither launches nor waits for anything.
inline constexpr int kLagSteps = 2;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// Undefined if the tensor is gone.
at::Tensor lock(const WeakTensor& tensor);

/// Whether it is an ordinary dense tensor of reals, and not empty. The functions below take no other.
bool is_measurable(const at::Tensor& tensor);

/// The largest magnitude in a tensor, or NaN.
class Peak {
 public:
  explicit Peak(const at::Tensor& tensor);
  double read() const;

 private:
  at::Tensor least_;
  at::Tensor greatest_;
};

/// One number that is NaN if any element is, by the cheapest op that says so.
at::Tensor summary_of(const at::Tensor& tensor);

/// These two read the whole tensor.
Sighting::State read_state(const at::Tensor& tensor);
size_t read_checksum(const at::Tensor& tensor);

/// Runs `reads`, and returns false if they met a tensor that a failed step left without a value. The failure itself is
/// the user's to see, so it is thrown on if these reads are the first to meet it. `reads` may run twice.
bool try_reading(c10::function_ref<void()> reads);

}  // namespace tutti
