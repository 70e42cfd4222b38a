// The fast paths that nn.MultiheadAttention, nn.TransformerEncoderLayer and nn.TransformerEncoder take in eval mode,
// as ordinary ops, so that they split as they do in training.
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <cmath>
#include <span>

#include "backend/ops/sparse_and_nested.h"

namespace tutti {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using torch::jit::Stack;

/// The `mask_type` of a mask that is batch x keys. The others broadcast to batch x heads x queries x keys.
constexpr int64_t kKeyPadding = 1;

std::tuple<Tensor, Tensor> multi_head_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                                int64_t width, int64_t heads, const Tensor& in_weight,
                                                const Tensor& in_bias, const Tensor& out_weight, const Tensor& out_bias,
                                                const MaybeTensor& mask, bool need_weights, bool average_weights,
                                                std::optional<int64_t> mask_type) {
  TORCH_CHECK(query.dim() == 3 && query.size(2) == width, "expected a 3-D `query` of width ", width, ", got ",
              query.sizes());
  TORCH_CHECK(heads > 0 && width % heads == 0, "`embed_dim` must divide evenly by `num_heads`");
  const auto project = [&](const Tensor& input, int64_t third) {
    return at::linear(input, in_weight.narrow(0, third * width, width), in_bias.narrow(0, third * width, width))
        .unflatten(2, {heads, width / heads})
        .transpose(1, 2);
  };
  const Tensor q = project(query, 0);
  const Tensor k = project(key, 1);
  const Tensor v = project(value, 2);
  const auto merge = [&](const Tensor& mixed) {
    return at::linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias);
  };
  const bool masked = mask && mask->defined();
  if (!masked && !need_weights) return {merge(at::scaled_dot_product_attention(q, k, v)), {}};

  Tensor scores = q.mul(1 / std::sqrt(static_cast<double>(q.size(3)))).matmul(k.transpose(2, 3));
  if (masked) {
    // As in the stock kernels, any value but zero hides a key.
    const Tensor hidden = mask->to(at::kBool);
    scores = scores.masked_fill(mask_type == kKeyPadding ? hidden.unsqueeze(1).unsqueeze(1) : hidden, -INFINITY);
  }
  const Tensor weights = scores.softmax(-1);
  const Tensor output = merge(weights.matmul(v));
  if (!need_weights) return {output, {}};
  return {output, average_weights ? weights.mean(1) : weights};
}

Tensor encoder_layer(const Tensor& source, int64_t width, int64_t heads, const Tensor& in_weight, const Tensor& in_bias,
                     const Tensor& out_weight, const Tensor& out_bias, bool use_gelu, bool norm_first, double eps,
                     const Tensor& norm_weight_1, const Tensor& norm_bias_1, const Tensor& norm_weight_2,
                     const Tensor& norm_bias_2, const Tensor& weight_1, const Tensor& bias_1, const Tensor& weight_2,
                     const Tensor& bias_2, const MaybeTensor& mask, std::optional<int64_t> mask_type) {
  const auto residual = [&](const Tensor& x, const Tensor& weight, const Tensor& bias, const auto& block) {
    const auto norm = [&](const Tensor& input) { return at::layer_norm(input, {width}, weight, bias, eps); };
    return norm_first ? x.add(block(norm(x))) : norm(x.add(block(x)));
  };
  const Tensor attended = residual(source, norm_weight_1, norm_bias_1, [&](const Tensor& x) {
    return std::get<0>(multi_head_attention(x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, mask,
                                            false, false, mask_type));
  });
  return residual(attended, norm_weight_2, norm_bias_2, [&](const Tensor& x) {
    const Tensor hidden = at::linear(x, weight_1, bias_1);
    return at::linear(use_gelu ? at::gelu(hidden) : hidden.relu(), weight_2, bias_2);
  });
}

/// A batch of sequences of several lengths. As a nested tensor it keeps the gaps after its sequences, so that its
/// buffer has the same shape for any lengths, and splits by batch.
struct Padded {
  /// Batch x positions x width.
  Tensor values;
  /// On the CPU.
  Tensor lengths;

  /// Batch x positions: true past the end of each sequence.
  Tensor padding() const { return at::arange(values.size(1)).ge(lengths.unsqueeze(1)).to(values.device()); }

  Tensor filled_with(double number) const { return values.masked_fill(padding().unsqueeze(2), number); }

  Tensor offsets() const { return at::arange(values.size(0)).mul(values.size(1) * values.size(2)); }

  Tensor nested() const {
    const Tensor widths = at::full_like(lengths, values.size(2));
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        values.contiguous().view(-1), at::stack({lengths, widths}, 1), at::stack({widths, at::ones_like(widths)}, 1),
        offsets());
  }

  /// None unless the tensor is laid out as by `nested`.
  static std::optional<Padded> of(const Tensor& tensor) {
    if (!tensor.is_nested() || tensor.dim() != 3) return std::nullopt;
    const auto* nested = at::native::get_nested_tensor_impl(tensor);
    const Tensor buffer = nested->get_unsafe_storage_as_tensor();
    const int64_t batch = tensor.size(0);
    const int64_t width = nested->opt_size(2).value_or(0);
    if (buffer.numel() == 0 || batch * width == 0 || buffer.numel() % (batch * width) != 0) return std::nullopt;
    const Padded padded{buffer.view({batch, -1, width}), nested->get_nested_sizes().select(1, 0)};
    const Tensor& strides = nested->get_nested_strides();
    const bool same = nested->get_storage_offsets().equal(padded.offsets()) &&
                      strides.select(1, 0).eq(width).logical_and(strides.select(1, 1).eq(1)).all().item().toBool() &&
                      padded.lengths.max().item().toLong() <= padded.values.size(1);
    return same ? std::optional(padded) : std::nullopt;
  }
};

/// The mask of the positions that are present, checked and on the CPU.
Tensor read_mask(const Tensor& values, const Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool, "Expected mask to be of ScalarType Bool, but got ", mask.scalar_type());
  TORCH_CHECK(values.dim() == 3 && mask.sizes() == values.sizes().slice(0, 2),
              "Expected an input of N * L * D and a mask of N * L, but got ", values.sizes(), " and ", mask.sizes());
  return mask.cpu();
}

Tensor lengths_up_to_first_gap(const Tensor& present) { return present.cumprod(1).sum(1); }

bool is_left_aligned(const Tensor& values, const Tensor& mask) {
  const Tensor present = read_mask(values, mask);
  return lengths_up_to_first_gap(present).equal(present.sum(1));
}

Tensor nested_from_mask(const Tensor& values, const Tensor& mask, bool check_mask) {
  TORCH_CHECK(!check_mask || is_left_aligned(values, mask), "Mask must be left-aligned without gaps");
  return Padded{values.clone(), lengths_up_to_first_gap(read_mask(values, mask))}.nested();
}

void nested_encoder_layer(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  c10::IValue& mask = arguments[arguments.size() - 2];
  const auto source = Padded::of(arguments.front().toTensor());
  if (!source || !mask.isNone()) return run_on_copies(op, stack);
  // A NaN in a gap would spread even with a weight of zero.
  arguments.front() = source->filled_with(0);
  mask = source->padding();
  arguments.back() = kKeyPadding;
  op.callBoxed(stack);
  stack->back() = Padded{stack->back().toTensor(), source->lengths}.nested();
}

void to_padded_tensor(const c10::OperatorHandle& op, Stack* stack) {
  const auto source = Padded::of(torch::jit::peek(*stack, 0, 3).toTensor());
  const c10::IValue& size = stack->back();
  if (!source || !size.isIntList() || source->values.sizes() != size.toIntVector()) return run_on_copies(op, stack);
  const Tensor result = source->filled_with(torch::jit::peek(*stack, 1, 3).toDouble());
  torch::jit::drop(*stack, 3);
  stack->emplace_back(result);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_native_multi_head_attention", TORCH_FN(multi_head_attention));
  m.impl("_transformer_encoder_layer_fwd", TORCH_FN(encoder_layer));
  m.impl("_nested_tensor_from_mask", TORCH_FN(nested_from_mask));
  m.impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(is_left_aligned));
}

TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, m) {
  m.impl("_transformer_encoder_layer_fwd", torch::CppFunction::makeFromBoxedFunction<nested_encoder_layer>());
  m.impl("to_padded_tensor", torch::CppFunction::makeFromBoxedFunction<to_padded_tensor>());
}

}  // namespace tutti
