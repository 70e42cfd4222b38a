// Ops that compute each element of their result from the same element of their broadcast operands.
#include "rules/families.h"

namespace tutti {
namespace {

void pointwise(RuleBuilder& s) { s.result(s.broadcast_all()); }

void two_results(RuleBuilder& s) {
  const Dims dims = s.broadcast_all();
  s.result(dims);
  s.result(dims);
}

void sum_or_difference(RuleBuilder& s) {
  pointwise(s);
  if (s.node().inputs.size() == 2 && s.type("self").dtype == s.type("other").dtype) s.linear();
}

void masked_fill(RuleBuilder& s) {
  require(std::get_if<Operand>(s.node().find("value")) == nullptr || s.rank("value") == 0);
  pointwise(s);
}

/// Its coefficients stay whole.
void adamw(RuleBuilder& s) {
  const Dims dims = s.take("param");
  for (const char* name : {"grad", "mean", "square"}) s.match(name, dims);
  require(s.rank("decay") == 0 && s.integer("index") >= 0 && s.shape("corrections") == s.shape("step_sizes") &&
          s.rank("step_sizes") == 1 && s.integer("index") < s.size("step_sizes", 0));
  for (int result = 0; result < 3; ++result) s.result(dims);
  s.flops(10 * s.numel_of(dims));
}

/// Those that have `_foreach_` forms.
void add_batchable_rules(RuleTable& table) {
  const auto add = [&](std::string_view names, void (*describe)(RuleBuilder&), bool in_place) {
    table.add(names, {.describe = describe, .any_strides = true, .batchable = true, .in_place = in_place});
  };
  add("add.Tensor add.Scalar sub.Tensor sub.Scalar", sum_or_difference, true);
  add("mul.Tensor mul.Scalar div.Tensor div.Scalar neg abs sign sgn sqrt exp log tanh sigmoid clamp clamp.Tensor "
      "clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor relu reciprocal rsqrt pow.Tensor_Scalar lerp.Scalar "
      "lerp.Tensor addcmul addcdiv",
      pointwise, true);
  add("maximum minimum", pointwise, false);
}

}  // namespace

void add_pointwise_rules(RuleTable& table) {
  add_batchable_rules(table);
  const Rule plain{.describe = pointwise, .any_strides = true};
  table.add(name_of(OpKind::kConvert), plain);
  table.add("rsub.Tensor threshold_backward gelu gelu_backward sigmoid_backward tanh_backward", plain);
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
  table.add("frexp.Tensor log_sigmoid_forward _prelu_kernel_backward", {.describe = two_results, .any_strides = true});
  table.add("tutti::adamw", {.describe = adamw, .any_strides = true});
  table.add("masked_fill.Scalar masked_fill.Tensor", {.describe = masked_fill, .any_strides = true});
  // Integers cannot be divided by zero.
  table.add("div.Tensor_mode floor_divide fmod.Tensor remainder.Tensor remainder.Scalar_Tensor",
            {.describe = pointwise, .any_strides = true, .fallible = true});
}

}  // namespace tutti
