#include "runtime/tensors.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include "graph/view.h"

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

bool has_strides(const at::TensorBase& tensor, std::span<const int64_t> strides) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

at::Tensor copy_in_order(const at::Tensor& tensor, std::span<const int64_t> order, at::ScalarType dtype) {
  at::Tensor copy =
      at::empty_strided(tensor.sizes(), dense_strides(span_of(tensor.sizes()), order), tensor.options().dtype(dtype));
  return copy.copy_(tensor);
}

at::Tensor in_order(const at::Tensor& tensor, std::span<const int64_t> order) {
  const bool already =
      order.empty() ? tensor.is_contiguous() : has_strides(tensor, dense_strides(span_of(tensor.sizes()), order));
  return already ? tensor : copy_in_order(tensor, order, tensor.scalar_type());
}

at::Tensor take(const at::Tensor& whole, const Cut& cut, int64_t begin, int64_t end) {
  const int64_t start = begin * cut.inner;
  const int64_t length = (end - begin) * cut.inner;
  if (cut.outer == 1) return whole.narrow(cut.dim, start, length);
  return whole.unflatten(cut.dim, {cut.outer, cut.size * cut.inner})
      .narrow(cut.dim + 1, start, length)
      .flatten(cut.dim, cut.dim + 1);
}

at::Tensor join_in_place(at::TensorList pieces, const Cut& cut) {
  const at::Tensor& first = pieces.front();
  if (pieces.size() == 1) return first;
  Ints sizes = first.sizes().vec();
  Ints strides = first.strides().vec();
  // A piece of length 1 has any stride, so the distance between pieces is what tells.
  strides[cut.dim] = (pieces[1].storage_offset() - first.storage_offset()) / sizes[cut.dim];
  if (cut.outer != 1 || strides[cut.dim] <= 0) return {};
  sizes[cut.dim] = 0;
  for (const at::Tensor& piece : pieces) {
    if (!piece.is_alias_of(first) || !has_strides(piece, strides) ||
        piece.storage_offset() != first.storage_offset() + sizes[cut.dim] * strides[cut.dim]) {
      return {};
    }
    sizes[cut.dim] += piece.size(cut.dim);
  }
  return first.as_strided(sizes, strides);
}

at::Tensor join(at::TensorList pieces, const Cut& cut, bool may_view) {
  if (at::Tensor whole = may_view ? join_in_place(pieces, cut) : at::Tensor(); whole.defined()) return whole;
  // In the pieces' own order of dimensions, which is what later views and kernels expect.
  const Ints order = type_of(pieces.front()).order;
  const int64_t dim = order.empty() ? cut.dim : inverse(order)[cut.dim];
  std::vector<at::Tensor> blocks;
  for (const at::Tensor& piece : pieces) {
    blocks.push_back(
        (order.empty() ? piece : piece.permute(order)).unflatten(dim, {cut.outer, piece.size(cut.dim) / cut.outer}));
  }
  const at::Tensor whole = at::cat(blocks, dim + 1).flatten(dim, dim + 1);
  return order.empty() ? whole : whole.permute(inverse(order));
}

PlainDispatch::PlainDispatch()
    : guard_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
             c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}

}  // namespace tutti
