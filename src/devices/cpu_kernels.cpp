#include "devices/cpu_kernels.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/attention.h"
#include "kernels/columns.h"
#include "kernels/elementwise.h"
#include "kernels/winograd.h"

namespace tutti {
namespace {

using at::Tensor;

float* floats_of(const Tensor& tensor) { return tensor.defined() ? static_cast<float*>(tensor.data_ptr()) : nullptr; }

/// Whether it is a float matrix with a row of channels for each of its other indices.
bool has_rows_of_channels(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && tensor.numel() > 0 && tensor.dim() >= 2 && tensor.size(1) >= 8 &&
         tensor.movedim(1, -1).is_contiguous();
}

kernels::Images images_of(const Tensor& tensor) {
  return {floats_of(tensor), tensor.size(0),   tensor.size(2),   tensor.size(3),
          tensor.size(1),    tensor.stride(0), tensor.stride(2), tensor.stride(3)};
}

bool suits_winograd(const Tensor& images, at::IntArrayRef weight, const ConvolutionGeometry& geometry) {
  constexpr std::array<int64_t, 2> kOnes{1, 1};
  return images.scalar_type() == at::kFloat && weight[2] == 3 && weight[3] == 3 && geometry.stride == kOnes &&
         geometry.dilation == kOnes && geometry.groups == 1 && !at::globalContext().deterministicAlgorithms() &&
         kernels::worth_transforming(weight[0], weight[1], images.size(0) * images.size(2) * images.size(3));
}

}  // namespace

void run_formula(const Formula& formula, std::span<const FormulaInput> inputs, std::span<const at::Tensor> outputs) {
  const at::IntArrayRef shape = outputs.front().sizes();
  const bool is_double = outputs.front().scalar_type() == at::kDouble;
  c10::SmallVector<int64_t, 128> strides(inputs.size() * shape.size(), 0);
  c10::SmallVector<double, 32> doubles(inputs.size());
  c10::SmallVector<float, 32> floats(inputs.size());
  c10::SmallVector<kernels::Array, 32> arrays;
  for (size_t i = 0; i < inputs.size(); ++i) {
    int64_t* own = strides.data() + i * shape.size();
    if (const at::Tensor* tensor = inputs[i].tensor) {
      for (int64_t dim = 0; dim < tensor->dim(); ++dim) {
        if (tensor->size(dim) != 1) own[shape.size() - tensor->dim() + dim] = tensor->stride(dim);
      }
      arrays.push_back({tensor->data_ptr(), own});
    } else {
      doubles[i] = inputs[i].number;
      floats[i] = static_cast<float>(inputs[i].number);
      arrays.push_back({is_double ? static_cast<void*>(&doubles[i]) : &floats[i], own});
    }
  }
  for (const at::Tensor& output : outputs) arrays.push_back({output.data_ptr(), output.strides().data()});
  const std::span<const kernels::Array> all(arrays.data(), arrays.size());
  kernels::run_elementwise(
      formula, {is_double, {shape.data(), shape.size()}, all.first(inputs.size()), all.subspan(inputs.size())});
}

Tensor cpu_matmul(const Tensor& a, const Tensor& b, const Tensor& bias) {
  const auto view_of = [](const Tensor& matrix) {
    return kernels::Matrix{floats_of(matrix), matrix.stride(-2), matrix.stride(-1)};
  };
  kernels::MatmulArgs args{a.size(-2), b.size(-1), a.size(-1), view_of(a), view_of(b), floats_of(bias)};
  const int64_t batch = a.dim() == 3 ? a.size(0) : 1;
  // Threads divide each matmul of a batch, and not the batch.
  if (a.scalar_type() != at::kFloat || !kernels::prefers_own_matmul(args) || (batch > 1 && at::get_num_threads() > 1) ||
      (bias.defined() && (bias.sizes() != b.sizes().slice(1) || !bias.is_contiguous()))) {
    return {};
  }
  const std::array sizes{batch, args.rows, args.columns};
  Tensor out = at::detail::empty_cpu(at::IntArrayRef(sizes).slice(3 - a.dim()), at::kFloat);
  args.out = floats_of(out);
  args.out_row_stride = args.columns;
  for (int64_t i = 0; i < batch; ++i) {
    kernels::matmul(args);
    args.a.data += a.stride(0);
    args.b.data += b.stride(0);
    args.out += out.stride(0);
  }
  return out;
}

Tensor channels_last(const Tensor& images) {
  if (images.stride(1) == 1) return images;
  if (images.size(1) > 1) return images.contiguous(at::MemoryFormat::ChannelsLast);
  const int64_t width = images.size(3);
  return images.contiguous().as_strided(images.sizes(), {images.size(2) * width, 1, width, 1});
}

Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, at::IntArrayRef sizes,
                const ConvolutionGeometry& geometry) {
  if (!suits_winograd(input, weight.sizes(), geometry)) return {};
  const Tensor source = channels_last(input);
  const Tensor taps = weight.stride(2) == 3 && weight.stride(3) == 1 ? weight : weight.contiguous();
  const Tensor offsets = bias.defined() ? bias.contiguous() : bias;
  Tensor result = at::detail::empty_cpu(sizes, at::kFloat, false, at::MemoryFormat::ChannelsLast);
  const bool flips = geometry.transposed;
  bool has_zero_tap = false;
  kernels::convolve({.input = images_of(source),
                     .output = images_of(result),
                     .filters = {floats_of(taps), taps.stride(flips ? 1 : 0), taps.stride(flips ? 0 : 1), flips},
                     .top = flips ? 2 - geometry.padding[0] : geometry.padding[0],
                     .left = flips ? 2 - geometry.padding[1] : geometry.padding[1],
                     .bias = floats_of(offsets),
                     .has_zero_tap = &has_zero_tap});
  return has_zero_tap ? Tensor() : result;
}

Tensor conv_weight_gradient(const Tensor& input, const Tensor& grad, const Tensor& weight,
                            const ConvolutionGeometry& geometry) {
  const at::IntArrayRef sizes = weight.sizes();
  if (!suits_winograd(grad, sizes, geometry)) return {};
  // It reads no weight, so it looks only at the first filters. A mask hides the same pixels from all.
  const auto first = weight.accessor<const float, 4>()[0];
  for (int64_t tap = 0; tap < sizes[1] * 9; ++tap) {
    if (first[tap / 9][tap / 3 % 3][tap % 3] == 0) return {};
  }
  // A transposed convolution is a plain one from its output to its input.
  const Tensor from = channels_last(geometry.transposed ? grad : input);
  const Tensor to = channels_last(geometry.transposed ? input : grad);
  Tensor result = at::detail::empty_cpu(sizes, at::kFloat);
  kernels::conv_weight_gradient({.input = images_of(from),
                                 .output = images_of(to),
                                 .filters = {floats_of(result), result.stride(0), result.stride(1)},
                                 .top = geometry.padding[0],
                                 .left = geometry.padding[1]});
  return result;
}

Tensor channel_moments(const Tensor& input) {
  if (!has_rows_of_channels(input)) return {};
  const int64_t channels = input.size(1);
  const int64_t rows = input.numel() / channels;
  const auto count = static_cast<double>(rows);
  std::vector<double> sums(2 * channels);
  std::vector<float> centre(channels);
  const kernels::Centred values{floats_of(input), centre.data()};
  const kernels::ColumnSums task{rows, channels, values, values, sums.data()};
  kernels::sum_columns(task);
  for (int64_t i = 0; i < channels; ++i) centre[i] = static_cast<float>(sums[i] / count);
  kernels::sum_columns(task);

  Tensor result = at::detail::empty_cpu({3, channels}, at::kDouble);
  auto* const moments = static_cast<double*>(result.data_ptr());
  for (int64_t i = 0; i < channels; ++i) {
    // What the rounding of the centre left over.
    const double rest = sums[i] / count;
    moments[i] = count;
    moments[channels + i] = centre[i] + rest;
    moments[2 * channels + i] = std::max(sums[channels + i] - count * rest * rest, 0.0);
  }
  return result;
}

std::array<Tensor, 2> batch_norm_sums(const Tensor& grad, const Tensor& input, const Tensor& mean,
                                      const Tensor& invstd) {
  if (!has_rows_of_channels(grad) || !has_rows_of_channels(input)) return {};
  const int64_t channels = input.size(1);
  const Tensor centre = mean.contiguous();
  std::vector<double> sums(2 * channels);
  kernels::sum_columns(
      {input.numel() / channels, channels, {floats_of(grad)}, {floats_of(input), floats_of(centre)}, sums.data()});
  const std::array<Tensor, 2> results{at::detail::empty_cpu({channels}, at::kFloat),
                                      at::detail::empty_cpu({channels}, at::kFloat)};
  for (int64_t i = 0; i < channels; ++i) {
    floats_of(results[0])[i] = static_cast<float>(sums[channels + i] * floats_of(invstd)[i * invstd.stride(0)]);
    floats_of(results[1])[i] = static_cast<float>(sums[i]);
  }
  return results;
}

std::array<Tensor, 3> attend(const AttentionArguments& arguments) {
  const auto& [query, key, value, mask, is_causal, scale, grad, out, logsumexp] = arguments;
  const Tensor bias = mask.defined() ? mask.expand({query.size(0), query.size(1), query.size(2), key.size(2)}) : mask;
  const auto has_rows = [](const Tensor* tensor) {
    return !tensor->defined() || (tensor->scalar_type() == at::kFloat && tensor->stride(3) == 1 && tensor->numel() > 0);
  };
  if (!kernels::rivals_blas() || query.size(1) != key.size(1) || query.size(2) < 8 || query.size(3) < 8 ||
      !std::ranges::all_of(std::array{&query, &key, &value, &bias, &grad, &out}, has_rows)) {
    return {};
  }
  // Positions before heads, as in ATen's kernel, so that joining the heads needs no copy.
  const auto like = [](const Tensor& tensor) {
    return Tensor(at::detail::empty_cpu({tensor.size(0), tensor.size(2), tensor.size(1), tensor.size(3)}, at::kFloat))
        .transpose(1, 2);
  };
  const bool is_backward = grad.defined();
  const std::array<Tensor, 3> results{
      like(query), is_backward ? like(key) : Tensor(at::detail::empty_cpu(query.sizes().slice(0, 3), at::kFloat)),
      is_backward ? like(value) : Tensor()};
  std::vector<kernels::Attention> heads(query.size(0) * query.size(1));
  for (int64_t i = 0; i < std::ssize(heads); ++i) {
    const auto rows = [&](const Tensor& tensor) -> kernels::Rows {
      if (!tensor.defined()) return {};
      const int64_t offset = i / query.size(1) * tensor.stride(0) + i % query.size(1) * tensor.stride(1);
      return {floats_of(tensor) + offset, tensor.stride(2)};
    };
    heads[i] = {.queries = query.size(2),
                .keys = key.size(2),
                .features = query.size(3),
                .scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(3)))),
                .is_causal = is_causal,
                .query = rows(query),
                .key = rows(key),
                .value = rows(value),
                .bias = rows(bias),
                .out = rows(is_backward ? out : results[0]),
                .logsumexp = rows(is_backward ? logsumexp : results[1]),
                .grad = rows(grad),
                .grad_query = rows(results[0]),
                .grad_key = rows(results[1]),
                .grad_value = rows(results[2])};
  }
  kernels::attend(heads);
  return results;
}

}  // namespace tutti
