// Ops that compute each element of their result from the same element of their broadcast operands.
#include <numbers>

#include "rules/families.h"

namespace tutti {
namespace {

using Expr = Terms::Expr;

void pointwise(Sketch& s) { s.result(s.broadcast_all()); }

void two_results(Sketch& s) {
  const Dims dims = s.broadcast_all();
  s.result(dims);
  s.result(dims);
}

void sum_or_difference(Sketch& s) {
  pointwise(s);
  if (s.node().inputs.size() == 2 && s.type("self").dtype == s.type("other").dtype) s.linear();
}

void masked_fill(Sketch& s) {
  require(std::get_if<Operand>(s.node().find("value")) == nullptr || s.rank("value") == 0);
  pointwise(s);
}

/// `base + factor * alpha`
Expr add_scaled(Terms& t, Expr base, Expr factor) {
  return t.has("alpha") ? t.apply(Opcode::kMulAdd, factor, t["alpha"], base) : base + factor;
}

template <Opcode kOpcode>
Expr of_self(Terms& t) {
  return t.apply(kOpcode, t["self"]);
}

template <Opcode kOpcode>
Expr of_self_and_other(Terms& t) {
  return t.apply(kOpcode, t["self"], t["other"]);
}

Expr clamp(Terms& t) {
  Expr value = t["self"];
  if (t.has("min")) value = t.apply(Opcode::kMax, value, t["min"]);
  if (t.has("max")) value = t.apply(Opcode::kMin, value, t["max"]);
  return value;
}

/// GELU's tanh form is `x * (1 + tanh(x * (kLinear + kCubic * x^2))) / 2`. ATen's erf form is fast as it is.
constexpr double kLinear = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kCubic = 0.044715 * kLinear;

Expr gelu_tangent(Terms& t, Expr x, Expr square) {
  require(t.has("approximate") && t.text("approximate") == "tanh");
  return t.apply(Opcode::kTanh, x * t.apply(Opcode::kMulAdd, square, t.number(kCubic), t.number(kLinear)));
}

Expr gelu(Terms& t) {
  const Expr x = t["self"];
  const Expr half = t.number(0.5);
  return x * t.apply(Opcode::kMulAdd, gelu_tangent(t, x, x * x), half, half);
}

Expr gelu_backward(Terms& t) {
  const Expr x = t["self"];
  const Expr half = t.number(0.5);
  const Expr square = x * x;
  const Expr tangent = gelu_tangent(t, x, square);
  const Expr slope = t.apply(Opcode::kMulAdd, square, t.number(1.5 * kCubic), t.number(0.5 * kLinear));
  const Expr flatness = t.apply(Opcode::kMulAdd, -tangent, tangent, t.number(1));
  return t["grad_output"] *
         t.apply(Opcode::kMulAdd, slope, x * flatness, t.apply(Opcode::kMulAdd, tangent, half, half));
}

void add_formulas(RuleTable& table) {
  const auto add = [&](std::string_view names, Expr (*formula)(Terms&), void (*sketch)(Sketch&) = pointwise) {
    table.add(names, {.sketch = sketch, .formula = formula, .any_strides = true, .batchable = true, .in_place = true});
  };
  const auto add_functional = [&](std::string_view names, Expr (*formula)(Terms&), bool batchable = false) {
    table.add(names, {.sketch = pointwise, .formula = formula, .any_strides = true, .batchable = batchable});
  };
  const auto plus = [](Terms& t) { return add_scaled(t, t["self"], t["other"]); };
  const auto minus = [](Terms& t) {
    return t.has("alpha") ? t.apply(Opcode::kMulAdd, t["other"], -t["alpha"], t["self"]) : t["self"] - t["other"];
  };
  add("add.Tensor add.Scalar", plus, sum_or_difference);
  add("sub.Tensor sub.Scalar", minus, sum_or_difference);
  add_functional("rsub.Tensor", [](Terms& t) { return t.apply(Opcode::kMulAdd, t["self"], -t["alpha"], t["other"]); });
  add("mul.Tensor mul.Scalar", of_self_and_other<Opcode::kMul>);
  add("div.Tensor div.Scalar", of_self_and_other<Opcode::kDiv>);
  add_functional("maximum", of_self_and_other<Opcode::kMax>, true);
  add_functional("minimum", of_self_and_other<Opcode::kMin>, true);
  add("neg", of_self<Opcode::kNeg>);
  add("abs", of_self<Opcode::kAbs>);
  add("sign sgn", of_self<Opcode::kSign>);
  add("sqrt", of_self<Opcode::kSqrt>);
  add("exp", of_self<Opcode::kExp>);
  add("log", of_self<Opcode::kLog>);
  add("tanh", of_self<Opcode::kTanh>);
  add("sigmoid", of_self<Opcode::kSigmoid>);
  add_functional(ops::kConvert, of_self<Opcode::kCopy>);
  add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp);
  add("relu", [](Terms& t) { return t.apply(Opcode::kMax, t["self"], t.number(0)); });
  add("reciprocal", [](Terms& t) { return t.number(1) / t["self"]; });
  add("rsqrt", [](Terms& t) { return t.number(1) / t.apply(Opcode::kSqrt, t["self"]); });
  add("pow.Tensor_Scalar", [](Terms& t) { return t.apply(Opcode::kPow, t["self"], t["exponent"]); });
  add("lerp.Scalar lerp.Tensor", [](Terms& t) { return t.apply(Opcode::kLerp, t["self"], t["end"], t["weight"]); });
  add("addcmul", [](Terms& t) {
    const Expr first = t.has("value") ? t["value"] * t["tensor1"] : t["tensor1"];
    return t.apply(Opcode::kMulAdd, first, t["tensor2"], t["self"]);
  });
  add("addcdiv", [](Terms& t) { return t["self"] + t["value"] * t["tensor1"] / t["tensor2"]; });
  add_functional("threshold_backward",
                 [](Terms& t) { return t.apply(Opcode::kKeepAbove, t["self"], t["threshold"], t["grad_output"]); });
  add_functional("gelu", gelu);
  add_functional("gelu_backward", gelu_backward);
  add_functional("sigmoid_backward",
                 [](Terms& t) { return t["grad_output"] * (t.number(1) - t["output"]) * t["output"]; });
  add_functional("tanh_backward", [](Terms& t) {
    return t["grad_output"] * t.apply(Opcode::kMulAdd, -t["output"], t["output"], t.number(1));
  });
}

}  // namespace

void add_pointwise_rules(RuleTable& table) {
  add_formulas(table);
  const Rule plain{.sketch = pointwise, .any_strides = true};
  table.add(
      "acos acosh angle asin asinh atan atan2 atanh ceil complex _conj_physical copysign.Tensor cos cosh digamma erf "
      "erfc erfinv exp2 expm1 floor fmax fmin frac gcd heaviside hypot i0 igamma igammac lcm lgamma log10 log1p log2 "
      "logaddexp logaddexp2 logit logit_backward nan_to_num nextafter polar polygamma pow.Scalar pow.Tensor_Tensor "
      "round round.decimals signbit sin sinc sinh tan trunc where.self xlogy.Tensor",
      plain);
  table.add(
      "eq.Scalar eq.Tensor ne.Scalar ne.Tensor lt.Scalar lt.Tensor le.Scalar le.Tensor gt.Scalar gt.Tensor ge.Scalar "
      "ge.Tensor isnan isneginf isposinf logical_and logical_not logical_or logical_xor",
      plain);
  table.add(
      "bitwise_and.Tensor bitwise_not bitwise_or.Tensor bitwise_xor.Tensor bitwise_left_shift.Tensor "
      "bitwise_right_shift.Tensor __lshift__.Scalar __lshift__.Tensor __rshift__.Scalar __rshift__.Tensor",
      plain);
  table.add(
      "elu elu_backward hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish "
      "hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_backward mish silu "
      "silu_backward softplus softplus_backward softshrink softshrink_backward threshold _prelu_kernel",
      plain);
  table.add(
      "special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_entr "
      "special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_modified_bessel_i0 "
      "special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri special_xlog1py "
      "special_zeta special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_spherical_bessel_j0",
      plain);
  table.add(
      "special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v "
      "special_chebyshev_polynomial_w special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u "
      "special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w special_hermite_polynomial_h "
      "special_hermite_polynomial_he special_laguerre_polynomial_l special_legendre_polynomial_p",
      plain);
  table.add("frexp.Tensor log_sigmoid_forward _prelu_kernel_backward", {.sketch = two_results, .any_strides = true});
  table.add("masked_fill.Scalar masked_fill.Tensor", {.sketch = masked_fill, .any_strides = true});
  // Integers cannot be divided by zero.
  table.add("div.Tensor_mode floor_divide fmod.Tensor remainder.Tensor remainder.Scalar_Tensor",
            {.sketch = pointwise, .any_strides = true, .fallible = true});
}

}  // namespace tutti
