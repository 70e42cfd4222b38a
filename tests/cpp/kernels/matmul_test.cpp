#include "kernels/matmul.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <gtest/gtest.h>

#include <array>

namespace tutti::kernels {
namespace {

/// Small integers, so that every order of summation is exact. The layouts are by rows, by columns, and with gaps.
at::Tensor matrix(int64_t rows, int64_t columns, int layout) {
  if (layout == 0) return at::randint(-4, 5, {rows, columns + 3}, at::kFloat).narrow(1, 1, columns);
  if (layout == 1) return at::randint(-4, 5, {columns, rows}, at::kFloat).t();
  return at::randint(-4, 5, {rows, columns, 2}, at::kFloat).select(2, 1);
}

Matrix view_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<float>(), tensor.stride(0), tensor.stride(1)};
}

TEST(Matmul, MatchesAtenForEveryLayoutAndEdge) {
  constexpr float kUntouched = 0.5;
  const std::vector<std::array<int64_t, 3>> sizes{{1, 1, 1},      {6, 32, 16},    {49, 67, 33},
                                                  {13, 300, 530}, {4001, 35, 20}, {20, 2200, 40}};
  for (int isa = 0; isa <= static_cast<int>(processor_isa()); ++isa) {
    for (const auto& [rows, columns, depth] : sizes) {
      for (int layouts = 0; layouts < 9; ++layouts) {
        const at::Tensor a = matrix(rows, depth, layouts % 3);
        const at::Tensor b = matrix(depth, columns, layouts / 3);
        const at::Tensor bias = matrix(1, columns, 0);
        const bool biased = layouts % 2 == 0;
        const at::Tensor out = at::full({rows + 1, columns + 1}, kUntouched, at::kFloat);
        matmul({rows, columns, depth, view_of(a), view_of(b), biased ? bias.const_data_ptr<float>() : nullptr,
                out.mutable_data_ptr<float>(), out.stride(0)},
               static_cast<Isa>(isa));
        const at::Tensor expected = at::full(out.sizes(), kUntouched, at::kFloat);
        expected.narrow(0, 0, rows).narrow(1, 0, columns).copy_(biased ? a.mm(b).add(bias) : a.mm(b));
        ASSERT_TRUE(out.equal(expected)) << rows << 'x' << columns << 'x' << depth << ", layouts " << layouts
                                         << ", ISA " << isa;
      }
    }
  }
}

}  // namespace
}  // namespace tutti::kernels
