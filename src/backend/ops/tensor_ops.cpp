// The ops that make, view, resize, fill, copy and read tutti's tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "backend/device/device_type.h"
#include "backend/device/storage_slices.h"
#include "backend/ops/tensor_ops.h"
#include "backend/ops/transfer.h"
#include "backend/trace/access.h"
#include "runtime/host.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;

void check_options(std::optional<at::Device> device, std::optional<bool> pin_memory) {
  if (device) check_device(*device);
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
             std::optional<at::Device> device, std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  check_options(device, pin_memory);
  return at::detail::empty_generic(size, storage_allocator(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                     std::optional<bool> pin_memory) {
  check_options(device, pin_memory);
  return blank(size, stride, c10::dtype_or_default(dtype));
}

Tensor& fill_with_number_(Tensor& self, const at::Scalar& value) {
  // Converting it now raises an overflow at the user's line.
  const Number number = from_aten(at::detail::scalar_tensor_static(value, self.scalar_type(), at::kCPU).item());
  // An element that the tensor repeats is filled once.
  Ints sizes = self.sizes().vec();
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    if (self.stride(dim) == 0) sizes[dim] = std::min<int64_t>(sizes[dim], 1);
  }
  Tensor distinct;
  if (self.sizes() != sizes) distinct = at::native::as_strided_tensorimpl(self, sizes, self.strides());
  const Tensor& target = distinct.defined() ? distinct : self;
  translating_errors([&] {
    Recorder::get().record({}, [&](Recording& recording) {
      write(recording, target, constant(recording, type_of(target), number), false);
    });
  });
  return self;
}

Tensor& copy_(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  translating_errors([&] { copy_tensor(self, source); });
  return self;
}

Tensor& fill_with_tensor_(Tensor& self, const Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ", value.dim(),
              " dimensions.");
  return is_tutti(value) ? copy_(self, value, false) : fill_with_number_(self, value.item());
}

Tensor& fill_with_zero_(Tensor& self) { return fill_with_number_(self, 0); }

Tensor efficient_zeros(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                       std::optional<at::Device> device, std::optional<bool> pin_memory) {
  Tensor zeros = empty(size, dtype, layout, device, pin_memory, std::nullopt);
  return fill_with_zero_(zeros);
}

at::Scalar local_scalar(const Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return translating_errors([&] {
    const Download download(self);
    const PlainDispatch plain;
    return download.tensors().front().as_strided({}, {}).item();
  });
}

const Tensor& resize_(const Tensor& self, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(size);
  if (self.sizes() != size) set_geometry(self, size, dense_strides(span_of(size), {}));
  if (format) {
    TORCH_CHECK(*format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
    self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's signature
}

Tensor& set_storage_(Tensor& self, at::Storage source, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  if (auto [whole, skipped] = place_of_slice(source); whole.unsafeGetStorageImpl() != source.unsafeGetStorageImpl()) {
    TORCH_CHECK(skipped % self.element_size() == 0, "tutti cannot set a tensor of ", self.scalar_type(),
                " to a slice that begins at byte ", skipped, " of its storage, in the middle of an element");
    const size_t bytes = stride.data() != nullptr
                             ? at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset)
                             : at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset);
    TORCH_CHECK(bytes <= source.nbytes(), "Trying to resize storage that is not resizable");
    return set_storage_(self, std::move(whole), offset + skipped / self.element_size(), size, stride);
  }
  at::native::checkSetStorage(self, std::move(source), offset, size, stride);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  set_geometry(self, size, stride.data() != nullptr ? stride.vec() : dense_strides(span_of(size), {}));
  return self;
}

Tensor& set_empty_(Tensor& self) {
  return set_storage_(self, at::Storage(at::Storage::use_byte_size_t(), 0, storage_allocator(), true), 0, {0}, {});
}

/// Autograd's `.data =` and `Module.to` keep a parameter's identity, and so its ties, only between compatible tensors.
bool shallow_copy_compatible(const Tensor& self, const Tensor& from) {
  const auto is_dense = [](const Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() && !tensor.is_meta() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return (is_dense(self) && is_dense(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void set_geometry(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  if (tensor.numel() == 0) return;
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

void register_tensor_ops(torch::Library& m) {
  m.impl("empty.memory_format", TORCH_FN(empty));
  m.impl("empty_strided", TORCH_FN(empty_strided));
  m.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  m.impl("fill_.Scalar", TORCH_FN(fill_with_number_));
  m.impl("fill_.Tensor", TORCH_FN(fill_with_tensor_));
  m.impl("zero_", TORCH_FN(fill_with_zero_));
  m.impl("copy_", TORCH_FN(copy_));
  m.impl("_lazy_clone", [](const Tensor& self) { return self.clone(); });
  m.impl("_local_scalar_dense", TORCH_FN(local_scalar));
  m.impl("record_stream", [](Tensor& /*self*/, at::Stream /*stream*/) {});

  m.impl("resize_", TORCH_FN(resize_));
  m.impl("set_", TORCH_FN(set_empty_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage_));
  m.impl("set_.source_Storage",
         [](Tensor& self, at::Storage source) -> Tensor& { return at::native::set_(self, std::move(source)); });
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));

  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(shallow_copy_compatible));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(shallow_copy_compatible));
}

}  // namespace tutti
