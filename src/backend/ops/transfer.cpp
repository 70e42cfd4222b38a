#include "backend/ops/transfer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <c10/core/GradMode.h>
#include "backend/device/context.h"
#include "backend/trace/access.h"
#include "backend/trace/step_logger.h"
#include "devices/cores.h"
#include "observe/journal.h"
#include "observe/long_wait.h"
#include "runtime/ops/memory_ops.h"
#include "runtime/tensors.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// What `tensor` sees of its storage, whose contents are in `buffer` unless that is null.
at::Tensor seen_by(const at::Tensor& tensor, DistributedBuffer* buffer, bool only_rows, double timeout) {
  const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
  const bool is_plain =
      buffer != nullptr && to_aten(buffer->type().dtype) == tensor.scalar_type() && buffer->type().bytes() >= bytes;
  DistributedBuffer::Stretch stored;
  if (is_plain && only_rows) {
    const size_t reach = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1, tensor.storage_offset());
    const int64_t end = std::min(static_cast<int64_t>(reach), buffer->type().numel());
    stored = read_stretch(*buffer, std::min(tensor.storage_offset(), end - 1), end, timeout);
  } else {
    stored = buffer != nullptr ? read_stretch(*buffer, 0, buffer->type().numel(), timeout)
                               : DistributedBuffer::Stretch{at::zeros({0}, at::kByte)};
    if (!is_plain) stored.elements = bitcast(stored.elements, tensor.scalar_type(), bytes / tensor.element_size());
  }
  at::Tensor view = stored.elements.as_strided(
      tensor.sizes(), tensor.strides(), stored.elements.storage_offset() + tensor.storage_offset() - stored.begin);
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void upload(const at::Tensor& to, const at::Tensor& from) {
  Recorder::get().before_upload(static_cast<int64_t>(to.nbytes()));
  const std::shared_ptr<Pool> pool = Context::get().pool();
  std::shared_ptr<DistributedBuffer> buffer;
  const bool is_parameter = to.requires_grad() || from.requires_grad();
  const Type type = type_of(to);
  std::optional<LongWait> shown;
  if (type.bytes() >= FlushPolicy::kLeastSentAhead && (is_parameter || !journal().has_launched()))
    shown.emplace("loading tensors");
  if (pool->hardware().is_imagined() && !StepLogger::keeps(type)) {
    const Context::Lock lock = Context::get().lock();
    if (StepLogger* logger = StepLogger::current()) buffer = logger->blank(type);
  }
  if (!buffer) pool->on_host([&] { buffer = pool->staging().copy(from, type, is_parameter); });
  give_contents(to, std::move(buffer));
}

}  // namespace

void give_contents(const at::Tensor& to, std::shared_ptr<DistributedBuffer> on_host) {
  Recorder& recorder = Recorder::get();
  recorder.record({}, [&](Recording& recording) { write(recording, to, value_of(std::move(on_host))); });
  recorder.after_upload(to);
}

at::Tensor blank(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, storage_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
}

Download::Download(std::span<const at::Tensor* const> tensors, bool only_rows) {
  Recorder& recorder = Recorder::get();
  std::vector<bool> has_value;
  values_ = recorder.compute([&] {
    std::vector<ValueRef> values;
    for (const at::Tensor* tensor : tensors) {
      const ValueRef& value = storage_handle_of(tensor->storage()).value;
      has_value.push_back(value && tensor->numel() > 0);
      if (has_value.back()) values.push_back(value);
    }
    return values;
  });
  const Context::Waiter waiter = Context::get().waiter();
  waiter.pool->on_host([&] {
    const SerialScope serial;
    auto value = values_.begin();
    for (size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = *tensors[i];
      if (tensor.numel() == 0) {
        tensors_.push_back(at::empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
      } else {
        tensors_.push_back(
            seen_by(tensor, has_value[i] ? (*value++)->buffer.get() : nullptr, only_rows, waiter.timeout));
      }
    }
  });
}

void hand_over(const at::Tensor& from, const at::Tensor& to) {
  Recorder::get().record(std::array{&from}, [&](Recording& recording) {
    ValueRef value = read(recording, from);
    value->in_storage = false;
    write(recording, to, std::move(value));
  });
}

void copy_tensor(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_same(from) || to.is_meta()) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  at::assert_no_internal_overlap(to);
  if ((to.is_cuda() || from.is_cuda()) && from.requires_grad() && c10::GradMode::is_enabled()) {
    throw Error(
        "gradients cannot flow between plain CUDA tensors and tutti, since PyTorch's autograd serves one accelerator. "
        "Put everything on tutti, as `tutti run` does, or detach() the tensor first.");
  }
  if (!is_tutti(to)) {
    const Download download(from);
    const PlainDispatch plain;
    const SerialScope serial;
    to.copy_(download.tensors().front());
    return;
  }
  if (!at::is_expandable_to(from.sizes(), to.sizes())) {
    const Ints both = at::infer_size(to.sizes(), from.sizes());
    TORCH_CHECK(false, "output with shape ", to.sizes(), " doesn't match the broadcast shape ", at::IntArrayRef(both));
  }
  if (to.numel() == 0) return;
  if (!is_tutti(from)) return upload(to, from);
  at::assert_no_partial_overlap(to, from);

  if (from.is_complex() && !to.is_complex() && to.scalar_type() != at::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  const bool all_bytes = to.scalar_type() == at::kByte && from.scalar_type() == at::kByte && to.dim() == 1 &&
                         to.sizes() == from.sizes() && fills_storage(to) && fills_storage(from);
  Recorder::get().record(std::array{&from}, [&](Recording& recording) {
    if (all_bytes && !storage_handle_of(to.storage()).value) {
      // This is how `deepcopy` copies a storage, whatever is in it.
      storage_handle_of(to.storage()).value = storage_handle_of(from.storage()).value;
    } else {
      write(recording, to, read(recording, from));
    }
  });
}

}  // namespace tutti
