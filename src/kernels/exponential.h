// Float exponentials that are inlined, where Sleef's are calls that take up to five times as long. Only the files that
// are compiled once for each instruction set include this.
#pragma once

#include <numbers>

#include "kernels/vec.h"

namespace tutti::kernels::CPU_CAPABILITY {

/// `e^x = power * (1 + rest)`
struct Exponential {
  at::vec::Vectorized<float> power;
  at::vec::Vectorized<float> rest;
};

/// For `x` between -87 and 88, or NaN.
[[gnu::always_inline]] inline Exponential exponential(const at::vec::Vectorized<float>& x) {
  using Floats = at::vec::Vectorized<float>;
  // Adding this rounds to a whole number, and leaves the biased exponent of its power of two in the lowest bits.
  const Floats shift(0x1.8p23F + 127);
  const Floats shifted = at::vec::fmadd(x, Floats(std::numbers::log2e_v<float>), shift);
  const Floats twos = shifted - shift;
  // ln 2 in two parts, of which the first has so few bits that its product is exact.
  constexpr float kHigh = 0x1.62e4p-1F;  // NOLINT(modernize-use-std-numbers)
  constexpr auto kLow = static_cast<float>(std::numbers::ln2 - kHigh);
  const Floats r = at::vec::fmadd(twos, Floats(-kLow), at::vec::fmadd(twos, Floats(-kHigh), x));
  Floats series(1.F / 5040);
  for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2})
    series = at::vec::fmadd(series, r, Floats(term));
  const auto power = at::vec::cast<int32_t>(shifted) << at::vec::Vectorized<int32_t>(23);
  return {at::vec::cast<float>(power), at::vec::fmadd(series, r * r, r)};
}

/// For `x` up to about 0, as in a softmax. What would be subnormal is 0.
[[gnu::always_inline]] inline at::vec::Vectorized<float> decay(const at::vec::Vectorized<float>& x) {
  using Floats = at::vec::Vectorized<float>;
  const Floats lowest(-87);
  const auto [power, rest] = exponential(at::vec::clamp_min(x, lowest));
  return Floats::blendv(at::vec::fmadd(power, rest, power), Floats(0), x < lowest);
}

/// Within three units in the last place.
[[gnu::always_inline]] inline at::vec::Vectorized<float> hyperbolic_tangent(const at::vec::Vectorized<float>& x) {
  using Floats = at::vec::Vectorized<float>;
  const Floats size = at::vec::clamp_max(x.abs(), Floats(10));
  const auto [power, rest] = exponential(size + size);
  const Floats above_one = at::vec::fmadd(power, rest, power - Floats(1));
  return (above_one / (above_one + Floats(2))) | (x & Floats(-0.F));
}

inline at::vec::Vectorized<double> hyperbolic_tangent(const at::vec::Vectorized<double>& x) { return x.tanh(); }

}  // namespace tutti::kernels::CPU_CAPABILITY
