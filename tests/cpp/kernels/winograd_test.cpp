#include "kernels/winograd.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <limits>

#include "devices/cores.h"

namespace tutti::kernels {
namespace {

using at::Tensor;

struct Sizes {
  int64_t count, inputs, outputs, height, width, top, left;
};

/// Channels last, with a channel to spare that must stay as it is.
Tensor with_gap(const Tensor& images) {
  const Tensor wide = at::full({images.size(0), images.size(2), images.size(3), images.size(1) + 1}, NAN, at::kFloat);
  return wide.narrow(3, 0, images.size(1)).permute({0, 3, 1, 2}).copy_(images);
}

Images images_of(const Tensor& t) {
  return {t.data_ptr<float>(), t.size(0), t.size(2), t.size(3), t.size(1), t.stride(0), t.stride(2), t.stride(3)};
}

/// The output, the input's gradient and the weight's.
using Results = std::array<Tensor, 3>;

struct Layer {
  Layer(const Sizes& s, Tensor (*draw)(at::IntArrayRef))
      : top(s.top),
        left(s.left),
        input(draw({s.count, s.inputs, s.height, s.width})),
        weight(draw({s.outputs, s.inputs, 3, 3})),
        bias(draw({s.outputs})),
        grad(draw({s.count, s.outputs, s.height + 2 * s.top - 2, s.width + 2 * s.left - 2})) {}

  Results stock(at::ScalarType dtype) const {
    const Tensor x = input.to(dtype);
    const Tensor w = weight.to(dtype);
    const auto [dx, dw, db] = at::convolution_backward(grad.to(dtype), x, w, {}, {1, 1}, {top, left}, {1, 1}, false,
                                                       {0, 0}, 1, {true, true, false});
    return {at::convolution(x, w, bias.to(dtype), {1, 1}, {top, left}, {1, 1}, false, {0, 0}, 1), dx, dw};
  }

  Results own(Isa isa) const {
    const Tensor x = with_gap(input);
    const Tensor dy = with_gap(grad);
    Results results{with_gap(grad).fill_(NAN), with_gap(input).fill_(NAN), at::full(weight.sizes(), NAN, at::kFloat)};
    auto* const taps = weight.data_ptr<float>();
    const int64_t stride = weight.stride(0);
    convolve({images_of(x), images_of(results[0]), {taps, stride, 9}, top, left, bias.data_ptr<float>()}, isa);
    convolve({images_of(dy), images_of(results[1]), {taps, 9, stride, true}, 2 - top, 2 - left}, isa);
    conv_weight_gradient({images_of(x), images_of(dy), {results[2].data_ptr<float>(), stride, 9}, top, left}, isa);
    for (const Tensor& images : {results[0], results[1]}) {
      const Tensor gap = images.as_strided({images.numel() / images.size(1)}, {images.stride(3)}, images.size(1));
      EXPECT_TRUE(gap.isnan().all().item<bool>());
    }
    return results;
  }

  int64_t top, left;
  Tensor input, weight, bias, grad;
};

Tensor small_integers(at::IntArrayRef sizes) { return at::randint(-3, 4, sizes, at::kFloat); }
Tensor normals(at::IntArrayRef sizes) { return at::randn(sizes, at::kFloat); }

TEST(Winograd, MatchesAtenForEveryEdge) {
  const std::vector<Sizes> cases{{1, 1, 1, 3, 3, 0, 0},    {2, 16, 32, 6, 6, 1, 1},   {3, 19, 70, 7, 9, 1, 0},
                                 {2, 150, 37, 1, 5, 1, 2}, {5, 33, 18, 13, 11, 3, 1}, {1, 130, 200, 4, 4, 1, 1}};
  for (int isa = 0; isa <= static_cast<int>(processor_isa()); ++isa) {
    for (size_t i = 0; i < cases.size(); ++i) {
      const Layer layer(cases[i], small_integers);
      const Results expected = layer.stock(at::kDouble);
      const Results actual = layer.own(static_cast<Isa>(isa));
      for (int r = 0; r < 3; ++r)
        EXPECT_TRUE(actual[r].equal(expected[r].to(at::kFloat))) << "ISA " << isa << ", case " << i << ", result " << r;
    }
  }
}

TEST(Winograd, RoundsAsFloatsUsuallyDo) {
  const Layer layer({4, 128, 96, 14, 14, 1, 1}, normals);
  const Results exact = layer.stock(at::kDouble);
  const Results stock = layer.stock(at::kFloat);
  const Results own = layer.own(best_isa());
  for (int r = 0; r < 3; ++r) {
    const auto error = [&](const Results& results) {
      return results[r].sub(exact[r]).norm().div(exact[r].norm()).item<double>();
    };
    // ATen's error depends on the kernel that oneDNN has for the processor.
    EXPECT_LT(error(own), 4 * std::numeric_limits<float>::epsilon())
        << "result " << r << ", against ATen's " << error(stock);
  }
}

TEST(Winograd, BitsDoNotDependOnTheThreads) {
  for (const Sizes& sizes : {Sizes{3, 40, 50, 20, 20, 1, 1}, Sizes{1, 140, 200, 6, 6, 1, 1}}) {
    const Layer layer(sizes, normals);
    const auto on = [&](int threads) {
      const ThreadScope scope(threads);
      return layer.own(best_isa());
    };
    const Results one = on(1);
    const Results three = on(3);
    for (int r = 0; r < 3; ++r) EXPECT_TRUE(one[r].equal(three[r])) << "result " << r;
  }
}

}  // namespace
}  // namespace tutti::kernels
