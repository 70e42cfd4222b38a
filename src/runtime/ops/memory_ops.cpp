// tutti's own ops that fill, copy and reinterpret memory.
#include "runtime/ops/memory_ops.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "runtime/ops/define.h"
#include "runtime/tensors.h"

namespace tutti {

at::Tensor bitcast(const at::Tensor& self, at::ScalarType dtype, int64_t count) {
  const at::Tensor result = at::empty({count}, self.options().dtype(dtype));
  const at::Tensor from = self.as_strided({self.numel()}, {1}).view(at::kByte);
  const at::Tensor to = result.view(at::kByte);
  const int64_t common = std::min(from.numel(), to.numel());
  to.slice(0, 0, common).copy_(from.slice(0, 0, common));
  to.slice(0, common).zero_();
  return result;
}

namespace {

at::Tensor full(at::IntArrayRef size, const at::Scalar& value, at::ScalarType dtype) {
  const at::Tensor result = at::empty(size, dtype);
  return result.fill_(value);
}

at::Tensor convert(const at::Tensor& self, at::ScalarType dtype, at::IntArrayRef order) {
  return copy_in_order(self, span_of(order), dtype);
}

at::Tensor gather_strided(const at::Tensor& self, at::IntArrayRef size, at::IntArrayRef stride, int64_t offset) {
  return self.as_strided(size, stride, self.storage_offset() + offset).clone();
}

at::Tensor scatter_strided(const at::Tensor& self, const at::Tensor& source, at::IntArrayRef stride, int64_t offset) {
  const at::Tensor result = self.clone();
  result.as_strided(source.sizes(), stride, offset).copy_(source);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tutti, m) {
  m.def("full(int[] size, Scalar value, ScalarType dtype) -> Tensor", everywhere(full));
  m.def("convert(Tensor self, ScalarType dtype, int[] order) -> Tensor", everywhere(convert));
  m.def("bitcast(Tensor self, ScalarType dtype, int count) -> Tensor", everywhere(bitcast));
  m.def("gather_strided(Tensor self, int[] size, int[] stride, int offset) -> Tensor", everywhere(gather_strided));
  m.def("scatter_strided(Tensor self, Tensor source, int[] stride, int offset) -> Tensor", everywhere(scatter_strided));
}

}  // namespace tutti
