#include "backend/trace/infer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "backend/trace/miniature.h"
#include "runtime/boxed.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

/// Strides for `sizes` that order its dimensions as those of `model` do. `model` has size 1 in the same places.
Ints strides_like(const at::Tensor& model, const Shape& sizes, bool keep_broadcasts) {
  // ATen lays results out by other rules when an operand has gaps, so the miniature of one must have them too.
  Ints strides(sizes.size(), model.is_non_overlapping_and_dense() ? 1 : 2);
  for (int64_t dim = 0; dim < model.dim(); ++dim) {
    if (keep_broadcasts && model.stride(dim) == 0) strides[dim] = 0;
    for (int64_t other = 0; other < model.dim(); ++other) {
      // Of two dimensions with one stride, as overlapping windows have, ATen takes the longer for the outer.
      const auto place = [&](int64_t d) { return std::tuple(model.stride(d), model.size(d), -d); };
      if (model.size(other) > 1 && model.stride(other) != 0 && place(other) < place(dim)) strides[dim] *= sizes[other];
    }
  }
  return strides;
}

/// None if the kernel refuses.
std::optional<std::vector<at::Tensor>> try_kernel(const Miniature& miniature, const Arguments& arguments) {
  const auto& [node, smallest] = miniature;
  // Even the smallest shard of attention has whole sequences. Some of ATen's own Meta kernels are in Python.
  const bool by_meta =
      node.op.name().starts_with("tutti::") && find_op(node.op.name()).hasKernelForDispatchKey(c10::DispatchKey::Meta);
  // Zeros are valid indices, and ones valid divisors.
  for (const int filler : {0, 1}) {
    try {
      std::vector<at::Tensor> inputs;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        const at::Tensor& real = *arguments.tensors()[i];
        const Shape sizes = smallest.shape_of(smallest.operands[i]);
        const Ints strides = strides_like(real, sizes, true);
        inputs.push_back(
            by_meta ? at::Tensor(at::detail::empty_strided_meta(sizes, strides, real.options().device(at::kMeta)))
                    : at::empty_strided(sizes, strides, real.scalar_type()).fill_(filler));
      }
      return BoxedCall(node)(inputs, {arguments.numbers().data(), arguments.numbers().size()});
    } catch (const std::exception&) {
      continue;
    }
  }
  return std::nullopt;
}

/// Whether the results can be written to the targets as stock PyTorch would, without its having anything to say.
bool fit_targets(std::span<const std::optional<Type>> results, const Arguments& arguments) {
  const OpInfo& info = arguments.info();
  for (size_t i = 0; i < arguments.targets().size(); ++i) {
    const at::Tensor& target = *arguments.targets()[i];
    const std::optional<Type>& result = results[i];
    if (!result) return false;
    const bool resizes = target.numel() == 0 && info.op.schema().arguments()[info.written[i]].is_out();
    const bool casts = info.op.hasTag(at::Tag::pointwise) && c10::canCast(to_aten(result->dtype), target.scalar_type());
    if ((target.sizes() != result->shape && !resizes) || (target.scalar_type() != to_aten(result->dtype) && !casts))
      return false;
  }
  return true;
}

/// The call's results, with the dtypes and the strides of the miniature's.
std::optional<OutputMetadata> infer_from(const Miniature& miniature, const Node& node, const Signature& signature,
                                         const Arguments& arguments) {
  const auto samples = try_kernel(miniature, arguments);
  if (!samples || samples->size() != signature.results.size()) return std::nullopt;
  OutputMetadata metadata;
  std::vector<std::optional<Type>> results(samples->size());
  metadata.strides.resize(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!signature.results[i].present) continue;
    const at::Tensor& sample = (*samples)[i];
    const Shape shape = signature.shape_of(signature.results[i].dims);
    const auto is_long = [](int64_t size) { return size > 1; };
    if (!sample.defined() || sample.sizes() != miniature.signature.shape_of(miniature.signature.results[i].dims) ||
        !std::ranges::equal(sample.sizes(), shape, {}, is_long, is_long)) {
      return std::nullopt;
    }
    metadata.strides[i] = product(shape) == 0 ? dense_strides(shape, {}) : strides_like(sample, shape, false);
    results[i] = Type{from_aten(sample.scalar_type()), shape, order_of(shape, metadata.strides[i])};
  }
  metadata.call = std::make_shared<const Call>(node, std::move(results), &signature);
  return metadata;
}

}  // namespace

std::shared_ptr<const OutputMetadata> infer(const Arguments& arguments) {
  const auto& ruled = arguments.info().ruled;
  if (!ruled) return nullptr;
  const Node node = arguments.node_for(*ruled);
  std::vector<Type> operands;
  operands.reserve(node.inputs.size());
  for (size_t i = 0; i < node.inputs.size(); ++i) operands.push_back(type_of(*arguments.tensors()[i]));
  const auto signature = signature_of(node, operands);
  if (!signature) return nullptr;

  const PlainDispatch plain;
  // The trial is no op of the user's, so a profiler must not count it.
  const at::DisableRecordFunctionGuard unprofiled;
  std::optional<OutputMetadata> metadata;
  if (const auto miniature = shortened(node, *signature, operands))
    metadata = infer_from(*miniature, node, *signature, arguments);
  if (!metadata) metadata = infer_from(smallest_shard(node, *signature), node, *signature, arguments);
  if (!metadata || !fit_targets(metadata->call->results, arguments)) return nullptr;
  // A rule may end with a list of results.
  if (const auto& returns = ruled->schema().returns(); returns.back().type()->kind() == c10::TypeKind::ListType)
    metadata->list_lengths.push_back(metadata->strides.size() + 1 - returns.size());
  return std::make_shared<const OutputMetadata>(std::move(*metadata));
}

std::shared_ptr<const OutputMetadata> infer_by_fake_kernel(const Arguments& arguments) {
  const OpInfo& info = arguments.info();
  const auto& returns = info.op.schema().returns();
  const auto makes_tensors = [](const c10::Argument& result) {
    return holds_tensors(result.type()) && (result.alias_info() == nullptr || result.alias_info()->isWrite());
  };
  if (!info.op.hasKernelForDispatchKey(c10::DispatchKey::Meta) || !std::ranges::all_of(returns, makes_tensors))
    return nullptr;
  const Node node = arguments.node_for(info.op);
  std::vector<at::Tensor> fakes;
  std::vector<Type> operands;
  for (const at::Tensor* real : arguments.tensors()) {
    fakes.emplace_back(at::detail::empty_strided_meta(real->sizes(), real->strides(), real->scalar_type()));
    operands.push_back(type_of(*real));
  }
  OutputMetadata metadata;
  std::vector<std::optional<Type>> results;
  const auto add = [&](const at::Tensor& result) {
    std::optional<Type>& type = results.emplace_back();
    if (result.defined()) (type = type_of(result))->dense = true;
    metadata.strides.push_back(type ? dense_strides(type->shape, type->order) : Ints());
  };
  for (const at::Tensor* target : arguments.targets()) add(*target);
  try {
    const PlainDispatch plain;
    const at::DisableRecordFunctionGuard unprofiled;
    torch::jit::Stack stack =
        BoxedCall(node).stack_for(fakes, {arguments.numbers().data(), arguments.numbers().size()});
    info.op.callBoxed(stack);
    for (size_t i = 0; i < returns.size(); ++i) {
      if (returns[i].alias_info() != nullptr) continue;
      if (stack[i].isList()) metadata.list_lengths.push_back(stack[i].toListRef().size());
      for_each_tensor(stack[i], [&](const at::Tensor& result) {
        TORCH_CHECK(!result.defined() || (result.is_meta() && result.layout() == at::kStrided));
        add(result);
      });
    }
  } catch (const std::exception&) {
    return nullptr;
  }
  if (results.empty()) return nullptr;
  const std::optional<Signature> signature = signature_of(node, operands);
  metadata.call = std::make_shared<const Call>(node, std::move(results), signature ? &*signature : nullptr);
  return std::make_shared<const OutputMetadata>(std::move(metadata));
}

}  // namespace tutti
