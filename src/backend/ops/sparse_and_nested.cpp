#include "backend/ops/sparse_and_nested.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_map>

#include "backend/device/context.h"
#include "backend/ops/transfer.h"
#include "backend/trace/dispatch.h"
#include "observe/journal.h"
#include "runtime/boxed.h"
#include "runtime/host.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;
using c10::DispatchKey;
using torch::jit::Stack;

Tensor moved(const Tensor& tensor, at::Device device) {
  if (!tensor.is_nested()) return tensor.to(device);
  const auto* nested = at::native::get_nested_tensor_impl(tensor);
  const Tensor same = at::detail::make_tensor<at::native::NestedTensorImpl>(
      nested->get_unsafe_storage_as_tensor().to(device), nested->get_nested_sizes(), nested->get_nested_strides(),
      nested->get_storage_offsets());
  // Many of the CPU's kernels take no gaps between the components.
  return device.is_cpu() ? same.contiguous() : same;
}

/// The tensors whose elements are all that `tensor` holds.
std::vector<Tensor> parts_of(const Tensor& tensor) {
  if (tensor.is_nested()) return tensor.unbind();
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    default:
      return {tensor};
  }
}

/// A tensor that an op writes to, and the copy that stands in for it.
class Target {
 public:
  Target(Tensor tensor, Tensor copy) : tensor_(std::move(tensor)), copy_(std::move(copy)) {
    for (const Tensor& part : parts_of(copy_)) before_.push_back(part.alias());
  }

  /// Whoever shares a part sees the change if the kernel wrote to that part, and not if it made a new one.
  void write_back() const {
    const std::vector<Tensor> after = parts_of(copy_);
    const auto same = [](const Tensor& a, const Tensor& b) { return a.is_alias_of(b) && a.sizes() == b.sizes(); };
    if (std::ranges::equal(before_, after, same) && (copy_.is_nested() || copy_.sizes() == tensor_.sizes())) {
      const std::vector<Tensor> parts = parts_of(tensor_);
      for (size_t i = 0; i < parts.size(); ++i) parts[i].copy_(after[i]);
      if (tensor_.is_sparse()) tensor_._coalesced_(copy_.is_coalesced());
      return;
    }
    const Tensor result = moved(copy_, tensor_.device());
    if (tensor_.is_sparse()) {
      tensor_.sparse_resize_and_clear_(result.sizes(), result.sparse_dim(), result.dense_dim());
    } else if (tensor_.layout() == at::kStrided) {
      tensor_.resize_(result.sizes());
    } else {
      tensor_.resize_as_sparse_(result);
    }
    tensor_.copy_(result);
  }

 private:
  Tensor tensor_;
  Tensor copy_;
  std::vector<Tensor> before_;
};

/// Replaces the arguments by what the CPU's kernel takes, and returns the device that the results belong on.
at::Device move_to_host(const c10::FunctionSchema& schema, std::span<c10::IValue> arguments) {
  at::Device home(c10::kPrivateUse1, 0);
  // Some kernels ask whether two arguments are the same tensor.
  std::unordered_map<const c10::TensorImpl*, Tensor> copies;
  // An op that names a device may move a tensor there. The sizes of a nested tensor's components are always on the CPU.
  const bool mixes_devices = std::ranges::any_of(arguments, &c10::IValue::isDevice) ||
                             schema.name().starts_with("aten::_nested") || !schema.name().starts_with("aten::");
  for (c10::IValue& argument : arguments) {
    if (argument.isDevice()) {
      home = std::exchange(argument, at::Device(at::kCPU)).toDevice();
      continue;
    }
    argument = map_tensors(argument, [&](const Tensor& tensor) {
      if (is_tutti(tensor)) {
        Tensor& copy = copies[tensor.unsafeGetTensorImpl()];
        if (copy.defined()) return copy;
        copy = moved(tensor, at::kCPU);
        // Some kernels keep what their backward needs only if they see that there will be one.
        if (tensor.requires_grad() && !copy.is_nested() && !copy.is_inference()) copy.set_requires_grad(true);
        return copy;
      }
      TORCH_CHECK(tensor.is_cpu() && (tensor.dim() == 0 || mixes_devices),
                  "Expected all tensors to be on the same device, but found at least two devices, tutti:0 and ",
                  tensor.device(), "! (when checking the arguments of ", name_of(schema), ")");
      return tensor;
    });
  }
  return home;
}

/// Ops whose CPU kernels touch no element themselves, and so serve for any device.
bool only_handles_parts(const c10::FunctionSchema& schema, DispatchKey cpu_key) {
  static constexpr auto kOfAnyLayout =
      std::to_array<std::string_view>({"_nested_tensor_size", "_nested_tensor_storage_offsets",
                                       "_nested_tensor_strides", "is_pinned", "is_same_size", "_pin_memory"});
  static constexpr auto kOfSparse = std::to_array<std::string_view>({"_coalesced_",
                                                                     "_dimI",
                                                                     "_dimV",
                                                                     "_nnz",
                                                                     "_sparse_coo_tensor_with_dims",
                                                                     "_sparse_coo_tensor_with_dims_and_tensors",
                                                                     "clone",
                                                                     "copy_",
                                                                     "copy_sparse_to_sparse_",
                                                                     "dense_dim",
                                                                     "empty",
                                                                     "empty_like",
                                                                     "is_coalesced",
                                                                     "resize_",
                                                                     "resize_as_sparse_",
                                                                     "sparse_dim",
                                                                     "sparse_resize_",
                                                                     "sparse_resize_and_clear_",
                                                                     "zero_",
                                                                     "zeros"});
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  const std::string_view name = std::string_view(schema.name()).substr(std::string_view("aten::").size());
  return std::ranges::any_of(schema.returns(), is_view) || std::ranges::count(kOfAnyLayout, name) > 0 ||
         (cpu_key == DispatchKey::NestedTensorCPU ? name == "copy_" : std::ranges::count(kOfSparse, name) > 0);
}

template <DispatchKey kCpuKey>
void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(kCpuKey, *stack);
}

/// An optimizer adds a sparse gradient to a dense parameter. Recording that keeps the step in one graph.
void add_sparse_in_place(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor self = torch::jit::peek(*stack, 0, 3).toTensor();
  const Tensor other = torch::jit::peek(*stack, 1, 3).toTensor();
  if (self.layout() != at::kStrided || !is_tutti(self) || !is_tutti(other) || other.sparse_dim() != 1 ||
      self.sizes() != other.sizes() || self.scalar_type() != other.scalar_type() || !self.is_floating_point()) {
    return run_on_copies(op, stack);
  }
  self.index_add_(0, other._indices()[0], other._values(), stack->back().toScalar());
  torch::jit::drop(*stack, 2);
}

/// A sparse optimizer reads the rows of its state that a gradient has.
void rows_of_mask(const c10::OperatorHandle& op, Stack* stack) {
  const Tensor self = torch::jit::peek(*stack, 0, 2).toTensor();
  const Tensor mask = torch::jit::peek(*stack, 1, 2).toTensor();
  if (self.layout() != at::kStrided || !is_tutti(self) || !is_tutti(mask) || !mask.is_sparse() ||
      mask.sparse_dim() != 1 || self.sizes() != mask.sizes() || mask._nnz() == 0) {
    return run_on_copies(op, stack);
  }
  const Tensor indices = mask._indices().clone();
  torch::jit::drop(*stack, 2);
  stack->emplace_back(at::_sparse_coo_tensor_unsafe(indices, self.index_select(0, indices[0]), self.sizes(),
                                                    self.options().layout(at::kSparse), mask.is_coalesced()));
}

void refuse_quantized(const c10::OperatorHandle& op, Stack* /*stack*/) {
  translating_errors([&] {
    throw Error("quantized tensors are not supported, and " + name_of(op.schema()) +
                " was asked for one. Keep it on the CPU, or call dequantize() before moving it.");
  });
}

/// By name, since a fallback never sees an op that has a composite kernel.
template <DispatchKey kCpuKey>
void register_layout(torch::Library& m, std::initializer_list<std::string_view> except = {}) {
  for (const c10::OperatorName& each : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(each);
    if (!op || each.getNamespace() != "aten" || !op->hasKernelForDispatchKey(kCpuKey)) continue;
    const std::string name = name_of(op->schema());
    if (std::ranges::count(except, name) > 0) continue;
    m.impl(name.c_str(), only_handles_parts(op->schema(), kCpuKey)
                             ? torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel<kCpuKey>>()
                             : torch::CppFunction::makeFromBoxedFunction<run_on_copies>());
  }
}

}  // namespace

void run_on_copies(const c10::OperatorHandle& op, Stack* stack) {
  const PlainDispatch plain;
  const c10::FunctionSchema& schema = op.schema();
  const Stack given = torch::jit::pop(*stack, schema.arguments().size());
  Stack copies = given;
  const at::Device home = move_to_host(schema, copies);

  const std::vector<size_t> written = written_arguments(schema);
  std::vector<Target> targets;
  for (const size_t position : written) {
    std::vector<Tensor> tensors;
    for_each_tensor(given[position], [&](const Tensor& tensor) { tensors.push_back(tensor); });
    auto tensor = tensors.begin();
    for_each_tensor(copies[position], [&](const Tensor& copy) {
      if (is_tutti(*tensor)) targets.emplace_back(*tensor, copy);
      ++tensor;
    });
  }
  const double start = Journal::steady_seconds();
  op.callBoxed(copies);
  journal().fell_back(name_of(schema), Journal::steady_seconds() - start);
  for (const Target& target : targets) target.write_back();

  for (size_t i = 0; i < copies.size(); ++i) {
    const c10::AliasInfo* alias = schema.returns()[i].alias_info();
    const auto same = std::ranges::find_if(
        written, [&](size_t at) { return alias != nullptr && *schema.arguments()[at].alias_info() == *alias; });
    stack->push_back(same != written.end() ? given[*same] : map_tensors(copies[i], [&](const Tensor& result) {
      return moved(result, home);
    }));
  }
  translating_errors([&] {
    Context::get().pool()->executor().change_stats([&](Stats& stats) { ++stats.unsplit_ops[name_of(schema)]; });
  });
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  register_layout<DispatchKey::SparseCPU>(m, {"aten::add_.Tensor", "aten::sparse_mask"});
  m.impl("sparse_mask", torch::CppFunction::makeFromBoxedFunction<rows_of_mask>());
  m.impl("add_.Tensor", torch::CppFunction::makeFromBoxedFunction<add_sparse_in_place>());
}

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, m) { register_layout<DispatchKey::SparseCsrCPU>(m); }

TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, m) {
  register_layout<DispatchKey::NestedTensorCPU>(m, {"aten::_transformer_encoder_layer_fwd", "aten::to_padded_tensor"});
}

// The ops that make these layouts from dense tensors.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  for (const char* name : {"_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr",
                           "_to_sparse_bsc", "_spdiags", "_nested_from_padded"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_copies>());
  }
  m.impl("_nested_view_from_buffer", torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel<DispatchKey::CPU>>());
  // The CPU's kernel only calls other ops, for a sparse gradient or a dense one.
  m.impl("_embedding_bag_backward", torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel<DispatchKey::CPU>>());
}

// Custom ops.
TORCH_LIBRARY_IMPL(_, SparsePrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_copies>()); }

TORCH_LIBRARY_IMPL(_, SparseCsrPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_copies>());
}

TORCH_LIBRARY_IMPL(_, QuantizedPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<refuse_quantized>());
}

}  // namespace tutti
