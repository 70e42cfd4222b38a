#include "runtime/tensors.h"

#include <ATen/ops/_foreach_copy.h>
#include <map>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include "ir/view.h"

namespace tutti {

static_assert(static_cast<int>(DType::kFloat) == static_cast<int>(at::kFloat) &&
              static_cast<int>(DType::kBool) == static_cast<int>(at::kBool) &&
              static_cast<int>(DType::kBFloat16) == static_cast<int>(at::kBFloat16) &&
              static_cast<int>(DType::kUInt64) == static_cast<int>(at::kUInt64));

at::Scalar to_aten(const Number& number) {
  if (const auto* complex = std::get_if<std::complex<double>>(&number)) return c10::complex<double>(*complex);
  if (const auto* real = std::get_if<double>(&number)) return *real;
  if (const auto* whole = std::get_if<int64_t>(&number)) return *whole;
  if (const auto* large = std::get_if<uint64_t>(&number)) return *large;
  return std::get<bool>(number);
}

Number from_aten(const at::Scalar& scalar) {
  if (scalar.isFloatingPoint()) return scalar.toDouble();
  if (scalar.isBoolean()) return scalar.toBool();
  if (scalar.isComplex()) return std::complex<double>(scalar.toComplexDouble());
  if (scalar.type() == at::kUInt64) return scalar.toUInt64();
  return scalar.toLong();
}

Type type_of(const at::TensorBase& tensor) {
  return {from_aten(tensor.scalar_type()), tensor.sizes().vec(),
          order_of(span_of(tensor.sizes()), span_of(tensor.strides())), tensor.is_non_overlapping_and_dense()};
}

at::Tensor zeros_of(const Type& type) {
  return at::empty_strided(type.shape, dense_strides(type.shape, type.order), to_aten(type.dtype)).zero_();
}

bool has_strides(const at::TensorBase& tensor, std::span<const int64_t> strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

bool has_layout_of(const at::TensorBase& tensor, const at::TensorBase& other) {
  return tensor.dtype() == other.dtype() && tensor.sizes() == other.sizes() && tensor.strides() == other.strides() &&
         tensor.storage_offset() == other.storage_offset() && tensor.is_conj() == other.is_conj() &&
         tensor.is_neg() == other.is_neg();
}

at::Tensor with_storage(const at::TensorBase& model, c10::Storage storage) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(model.options().computeDispatchKey()), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

at::Tensor place_of(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.storage();
  return with_storage(tensor, {c10::Storage::use_byte_size_t(), storage.nbytes(),
                               c10::DataPtr(const_cast<void*>(storage.data()), storage.device())});
}

void copy_all(at::TensorList targets, at::TensorList sources) {
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> lists;
  for (size_t i = 0; i < targets.size(); ++i) {
    auto& [to, from] = lists[targets[i].scalar_type()];
    to.push_back(targets[i]);
    from.push_back(sources[i]);
  }
  for (const auto& [dtype, list] : lists) at::_foreach_copy_(list.first, list.second);
}

at::Tensor copy_in_order(const at::Tensor& tensor, std::span<const int64_t> order, at::ScalarType dtype) {
  at::Tensor copy =
      at::empty_strided(tensor.sizes(), dense_strides(span_of(tensor.sizes()), order), tensor.options().dtype(dtype));
  return copy.copy_(tensor);
}

bool is_in_order(const at::Tensor& tensor, std::span<const int64_t> order) {
  return order.empty() ? tensor.is_contiguous() : has_strides(tensor, dense_strides(span_of(tensor.sizes()), order));
}

at::Tensor in_order(const at::Tensor& tensor, std::span<const int64_t> order) {
  return is_in_order(tensor, order) ? tensor : copy_in_order(tensor, order, tensor.scalar_type());
}

at::Tensor narrow(const at::Tensor& whole, const ShardDim& shard_dim, int64_t begin, int64_t end) {
  const int64_t start = begin * shard_dim.inner;
  const int64_t length = (end - begin) * shard_dim.inner;
  if (shard_dim.outer == 1) return whole.narrow(shard_dim.dim, start, length);
  return whole.unflatten(shard_dim.dim, {shard_dim.outer, shard_dim.size * shard_dim.inner})
      .narrow(shard_dim.dim + 1, start, length)
      .flatten(shard_dim.dim, shard_dim.dim + 1);
}

at::Tensor concat_in_place(at::TensorList shards, const ShardDim& shard_dim) {
  const at::Tensor& first = shards.front();
  if (shards.size() == 1) return first;
  Ints sizes = first.sizes().vec();
  Ints strides = first.strides().vec();
  // A shard of length 1 has any stride, so the distance between shards is what tells.
  strides[shard_dim.dim] = (shards[1].storage_offset() - first.storage_offset()) / sizes[shard_dim.dim];
  if (shard_dim.outer != 1 || strides[shard_dim.dim] <= 0) return {};
  sizes[shard_dim.dim] = 0;
  for (const at::Tensor& shard : shards) {
    if (!shard.is_alias_of(first) || !has_strides(shard, strides) ||
        shard.storage_offset() != first.storage_offset() + sizes[shard_dim.dim] * strides[shard_dim.dim]) {
      return {};
    }
    sizes[shard_dim.dim] += shard.size(shard_dim.dim);
  }
  return first.as_strided(sizes, strides);
}

at::Tensor concat(at::TensorList shards, const ShardDim& shard_dim, bool may_view) {
  if (at::Tensor whole = may_view ? concat_in_place(shards, shard_dim) : at::Tensor(); whole.defined()) return whole;
  // In the shards' own order of dimensions, which is what later views and kernels expect.
  const Ints order = type_of(shards.front()).order;
  const int64_t dim = order.empty() ? shard_dim.dim : inverse(order)[shard_dim.dim];
  std::vector<at::Tensor> blocks;
  for (const at::Tensor& shard : shards) {
    blocks.push_back((order.empty() ? shard : shard.permute(order))
                         .unflatten(dim, {shard_dim.outer, shard.size(shard_dim.dim) / shard_dim.outer}));
  }
  const at::Tensor whole = at::cat(blocks, dim + 1).flatten(dim, dim + 1);
  return order.empty() ? whole : whole.permute(inverse(order));
}

PlainDispatch::PlainDispatch()
    : guard_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
             c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

}  // namespace tutti
