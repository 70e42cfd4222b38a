// Real tensors: their types, and cutting and joining them.
#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <span>
#include <vector>

#include "ir/graph.h"
#include "ir/sharding.h"

namespace tutti {

inline std::span<const int64_t> span_of(at::IntArrayRef values) { return {values.data(), values.size()}; }
inline at::ScalarType to_aten(DType dtype) { return static_cast<at::ScalarType>(dtype); }
inline DType from_aten(at::ScalarType dtype) { return static_cast<DType>(dtype); }

at::Scalar to_aten(const Number& number);
Number from_aten(const at::Scalar& scalar);

Type type_of(const at::TensorBase& tensor);

/// Dense, and on the host.
at::Tensor zeros_of(const Type& type);

/// Whether the tensor has these strides in every dimension longer than 1.
bool has_strides(const at::TensorBase& tensor, std::span<const int64_t> strides);

/// Whether they have the same dtype, sizes, strides and offset.
bool has_layout_of(const at::TensorBase& tensor, const at::TensorBase& other);

/// A tensor of that storage, laid out as the model is.
at::Tensor with_storage(const at::TensorBase& model, c10::Storage storage);

/// A tensor at the same address, which does not keep its memory.
at::Tensor place_of(const at::TensorBase& tensor);

/// In one launch for each dtype, where the device has such a kernel.
void copy_all(at::TensorList targets, at::TensorList sources);

/// A copy of the tensor, dense, with its dimensions in `order`.
at::Tensor copy_in_order(const at::Tensor& tensor, std::span<const int64_t> order, at::ScalarType dtype);

bool is_in_order(const at::Tensor& tensor, std::span<const int64_t> order);

/// The tensor itself if it is dense with its dimensions in `order`, else such a copy.
at::Tensor in_order(const at::Tensor& tensor, std::span<const int64_t> order);

/// A shard. It is a view unless it has gaps along its dimension.
at::Tensor narrow(const at::Tensor& whole, const ShardDim& shard_dim, int64_t begin, int64_t end);

/// The whole as a view, if the shards lie side by side in one buffer. Undefined otherwise.
at::Tensor concat_in_place(at::TensorList shards, const ShardDim& shard_dim);

/// With `may_view`, that view if there is one, and otherwise a copy.
at::Tensor concat(at::TensorList shards, const ShardDim& shard_dim, bool may_view);

/// While one lives, its thread's ATen calls go straight to kernels: past autograd, autocast and any Python mode.
class PlainDispatch {
 public:
  PlainDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard guard_;
};

}  // namespace tutti
