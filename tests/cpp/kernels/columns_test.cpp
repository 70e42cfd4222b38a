#include "kernels/columns.h"

#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "devices/cores.h"

namespace tutti::kernels {
namespace {

at::Tensor sums_of(const at::Tensor& a, const at::Tensor& b, const at::Tensor& centre_of_b, Isa isa) {
  at::Tensor sums = at::full({2, a.size(1)}, NAN, at::kDouble);
  const Centred second{b.data_ptr<float>(), centre_of_b.data_ptr<float>()};
  sum_columns({a.size(0), a.size(1), {a.data_ptr<float>()}, second, sums.data_ptr<double>()}, isa);
  return sums;
}

TEST(Columns, MatchAtenForEveryEdge) {
  for (int isa = 0; isa <= static_cast<int>(processor_isa()); ++isa) {
    for (const int64_t rows : {1, 32, 45, 3001}) {
      for (const int64_t columns : {1, 16, 37, 300}) {
        const at::Tensor a = at::randint(-9, 10, {rows, columns}, at::kFloat);
        const at::Tensor b = at::randint(-9, 10, {rows, columns}, at::kFloat);
        const at::Tensor centre = at::randint(-9, 10, {columns}, at::kFloat);
        const at::Tensor sums = sums_of(a, b, centre, static_cast<Isa>(isa)).to(at::kFloat);
        EXPECT_TRUE(sums[0].equal(a.sum(0)) && sums[1].equal(b.sub(centre).mul(a).sum(0)))
            << "ISA " << isa << ", " << rows << " x " << columns;
      }
    }
  }
}

TEST(Columns, LongOnesLoseNoPrecision) {
  const at::Tensor tenths = at::full({1 << 20, 8}, 0.1, at::kFloat);
  const at::Tensor error = sums_of(tenths, tenths, tenths[0], best_isa())[0].div(0.1 * (1 << 20)).sub(1);
  EXPECT_LT(error.abs().max().item<double>(), 1e-6);
}

TEST(Columns, BitsDoNotDependOnTheThreads) {
  const at::Tensor a = at::randn({9000, 40}, at::kFloat);
  const auto on = [&](int threads) {
    const ThreadScope scope(threads);
    return sums_of(a, a, a[0], best_isa());
  };
  EXPECT_TRUE(on(1).equal(on(3)));
}

}  // namespace
}  // namespace tutti::kernels
