// tutti's own CPU kernels, on tensors. Those that return a tensor give an undefined one where ATen's is the better
// choice.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <span>

#include "ir/formula.h"

namespace tutti {

/// An input of a formula: a tensor that broadcasts to the outputs, or a number if that is null.
struct FormulaInput {
  const at::Tensor* tensor = nullptr;
  double number = 0;
};

/// The outputs are dense, with one shape and the same strides. Each may be the very same tensor as an
/// input.
void run_formula(const Formula& formula, std::span<const FormulaInput> inputs, std::span<const at::Tensor> outputs);

/// `a b + bias`, for matrices or batches of them. `bias` may be undefined.
at::Tensor cpu_matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias);

/// The arguments of `aten::convolution` that are not tensors. Each list has an entry for each axis.
struct ConvolutionGeometry {
  std::array<int64_t, 2> stride;
  std::array<int64_t, 2> padding;
  std::array<int64_t, 2> dilation;
  bool transposed = false;
  int64_t groups = 1;
};

/// The result has the shape `sizes` and its channels last. `bias` may be undefined. This and the next leave a weight
/// with a zero tap to ATen, and every weight while PyTorch is asked to be deterministic.
at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, at::IntArrayRef sizes,
                    const ConvolutionGeometry& geometry);

/// The gradient of the weight.
at::Tensor conv_weight_gradient(const at::Tensor& input, const at::Tensor& grad, const at::Tensor& weight,
                                const ConvolutionGeometry& geometry);

/// The same images with their channels last, in a way that ATen can tell even if there is only one.
at::Tensor channels_last(const at::Tensor& images);

/// `tutti::moments` over every dimension but the second.
at::Tensor channel_moments(const at::Tensor& input);

/// The gradients of a BatchNorm's weight and bias, given the statistics that it saved in training.
std::array<at::Tensor, 2> batch_norm_sums(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& mean,
                                          const at::Tensor& invstd);

/// The arguments of `tutti::attention`, and those that its backward pass adds.
struct AttentionArguments {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  bool is_causal = false;
  std::optional<double> scale;
  at::Tensor grad{};
  at::Tensor out{};
  at::Tensor logsumexp{};
};

/// The result and its logsumexp, or with a `grad` the gradients of the query, the key and the value.
std::array<at::Tensor, 3> attend(const AttentionArguments& arguments);

}  // namespace tutti
