// Moves data between the user's CPU tensors and the pool.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>
#include <vector>

#include "backend/trace/value.h"

namespace tutti {

inline bool is_tutti(const at::TensorBase& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

/// A tutti tensor with no contents yet.
at::Tensor blank(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);

/// The contents of some tutti tensors, computed and waited for.
class Download {
 public:
  /// With their whole storages, which a kernel may look at.
  explicit Download(std::span<const at::Tensor* const> tensors) : Download(tensors, false) {}
  /// With no more of its storage than the rows that have its elements.
  explicit Download(const at::Tensor& tensor) : Download(std::array{&tensor}, true) {}

  /// CPU tensors with the same sizes and strides. They may be the pool's own memory: nothing may write to them, and
  /// they last only as long as this object.
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

 private:
  Download(std::span<const at::Tensor* const> tensors, bool only_rows);

  std::vector<ValueRef> values_;
  std::vector<at::Tensor> tensors_;
};

/// `copy_`, where at least one side is tutti's. A source on the CPU is copied before it returns.
void copy_tensor(const at::Tensor& to, const at::Tensor& from);

/// As a copy, from a tensor that is about to be dropped, so that no node is needed.
void hand_over(const at::Tensor& from, const at::Tensor& to);

/// As an upload does. The buffer has the tensor's type.
void give_contents(const at::Tensor& to, std::shared_ptr<DistributedBuffer> on_host);

}  // namespace tutti
