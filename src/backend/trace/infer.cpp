#include "backend/trace/infer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <tuple>
#include <utility>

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
std::optional<std::vector<at::Tensor>> try_smallest_shard(Node node, const Signature& smallest,
                                                          const Arguments& arguments) {
  smallest.write_sizes(node);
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
bool fit_targets(const Call& call, const Arguments& arguments) {
  const OpInfo& info = arguments.info();
  for (size_t i = 0; i < arguments.targets().size(); ++i) {
    const at::Tensor& target = *arguments.targets()[i];
    const std::optional<Type>& result = call.results[i];
    if (!result) return false;
    const bool resizes = target.numel() == 0 && info.op.schema().arguments()[info.written[i]].is_out();
    const bool casts = info.op.hasTag(at::Tag::pointwise) && c10::canCast(to_aten(result->dtype), target.scalar_type());
    if ((target.sizes() != result->shape && !resizes) || (target.scalar_type() != to_aten(result->dtype) && !casts))
      return false;
  }
  return true;
}

}  // namespace

std::shared_ptr<const OutputMetadata> infer(const Arguments& arguments) {
  const auto& ruled = arguments.info().ruled;
  if (!ruled) return nullptr;
  Call call{.node = arguments.node_for(*ruled), .results = {}};
  std::vector<Type> operands;
  operands.reserve(call.node.inputs.size());
  for (size_t i = 0; i < call.node.inputs.size(); ++i) operands.push_back(type_of(*arguments.tensors()[i]));
  const auto signature = signature_of(call.node, operands);
  if (!signature) return nullptr;

  Signature smallest = *signature;
  for (Factor& factor : smallest.factors) {
    if (factor.split != Splittable::kNever) factor.size = 2;
  }
  const PlainDispatch plain;
  // The trial is no op of the user's, so a profiler must not count it.
  const at::DisableRecordFunctionGuard unprofiled;
  const auto samples = try_smallest_shard(call.node, smallest, arguments);
  if (!samples || samples->size() != signature->results.size()) return nullptr;

  OutputMetadata metadata;
  for (size_t i = 0; i < samples->size(); ++i) {
    const Signature::Result& result = signature->results[i];
    const at::Tensor& sample = (*samples)[i];
    call.results.emplace_back();
    metadata.strides.emplace_back();
    if (!result.present) continue;
    if (!sample.defined() || sample.sizes() != smallest.shape_of(result.dims)) return nullptr;
    const Shape shape = signature->shape_of(result.dims);
    metadata.strides.back() = product(shape) == 0 ? dense_strides(shape, {}) : strides_like(sample, shape, false);
    call.results.back() = Type{from_aten(sample.scalar_type()), shape, order_of(shape, metadata.strides.back())};
  }
  if (!fit_targets(call, arguments)) return nullptr;
  // A rule may end with a list of results.
  if (const auto& returns = ruled->schema().returns(); returns.back().type()->kind() == c10::TypeKind::ListType)
    metadata.list_lengths.push_back(samples->size() + 1 - returns.size());
  metadata.call = std::make_shared<const Call>(std::move(call));
  return std::make_shared<const OutputMetadata>(std::move(metadata));
}

}  // namespace tutti
