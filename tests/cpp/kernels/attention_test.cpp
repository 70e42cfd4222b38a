#include "kernels/attention.h"

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

namespace tutti::kernels {
namespace {

using at::Tensor;

Tensor drawn(int64_t rows, int64_t columns) {
  return at::randn({1, 1, rows, columns + 3}, at::kFloat).narrow(3, 0, columns);
}

Rows rows_of(const Tensor& tensor) { return {tensor.data_ptr<float>(), tensor.stride(2)}; }

void compare(Isa isa, int64_t queries, int64_t keys, int64_t features, bool is_causal, bool is_biased) {
  constexpr float kScale = 0.3F;
  const Tensor query = drawn(queries, features);
  const Tensor key = drawn(keys, features);
  const Tensor value = drawn(keys, features);
  const Tensor grad = drawn(queries, features);
  const Tensor bias = drawn(queries, keys);
  // The last query sees no key at all.
  bias.masked_fill_(bias.gt(1), -INFINITY).select(2, -1).fill_(-INFINITY);

  const auto wide = [](const Tensor& tensor) { return tensor.to(at::kDouble).contiguous(); };
  const std::optional<Tensor> mask = is_biased ? std::optional(wide(bias)) : std::nullopt;
  const auto [out, logsumexp] =
      at::_scaled_dot_product_flash_attention_for_cpu(wide(query), wide(key), wide(value), 0, is_causal, mask, kScale);
  const auto [grad_query, grad_key, grad_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      wide(grad), wide(query), wide(key), wide(value), out, logsumexp, 0, is_causal, mask, kScale);

  const std::array expected{out, logsumexp.unsqueeze(3), grad_query, grad_key, grad_value};
  std::vector<Tensor> actual;
  actual.reserve(expected.size());
  for (const Tensor& result : expected) actual.push_back(drawn(result.size(2), result.size(3)).fill_(NAN));
  Attention head{queries,
                 keys,
                 features,
                 kScale,
                 is_causal,
                 rows_of(query),
                 rows_of(key),
                 rows_of(value),
                 is_biased ? rows_of(bias) : Rows(),
                 rows_of(actual[0]),
                 rows_of(actual[1]),
                 {},
                 rows_of(actual[2]),
                 rows_of(actual[3]),
                 rows_of(actual[4])};
  attend({&head, 1}, isa);
  head.grad = rows_of(grad);
  attend({&head, 1}, isa);
  for (size_t r = 0; r < expected.size(); ++r)
    EXPECT_TRUE(wide(actual[r]).allclose(expected[r], 1e-5, 1e-5)) << "result " << r;
}

TEST(Attention, MatchesAtenForEveryMaskAndEdge) {
  const std::vector<std::array<int64_t, 3>> sizes{{1, 1, 1}, {16, 16, 16}, {70, 33, 20}, {33, 150, 9}, {300, 410, 8}};
  for (int isa = 0; isa <= static_cast<int>(processor_isa()); ++isa) {
    for (const auto& [queries, keys, features] : sizes) {
      for (int masks = 0; masks < 4; ++masks) {
        SCOPED_TRACE(c10::str("ISA ", isa, ", ", queries, 'x', keys, 'x', features, ", masks ", masks));
        compare(static_cast<Isa>(isa), queries, keys, features, masks % 2 == 1, masks >= 2);
      }
    }
  }
}

}  // namespace
}  // namespace tutti::kernels
