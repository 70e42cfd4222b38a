// Elementwise arithmetic, comparisons and selection, and the joining of equal tensors.
#include <algorithm>
#include <numeric>

#include "rules/families.h"

namespace tutti {
namespace {

using Expr = Terms::Expr;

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
  // A bound may lie outside a narrow integer's range.
  require(is_floating(t.result_type(0).dtype) || t.result_type(0).dtype == DType::kLong);
  Expr value = t["self"];
  if (t.has("min")) value = t.apply(Opcode::kMax, value, t["min"]);
  if (t.has("max")) value = t.apply(Opcode::kMin, value, t["max"]);
  return value;
}

/// Bools, integers and floats, in the order in which they promote.
int category_of(DType dtype) { return is_floating(dtype) ? 2 : dtype == DType::kBool ? 0 : 1; }

/// Covers operands of one dtype, and a number that takes that of the tensor beside it.
std::pair<Expr, Expr> compared(Terms& t) {
  const DType dtype = t.type("self").dtype;
  const auto* slot = std::get_if<Slot>(t.node().find("other"));
  if (slot == nullptr) {
    require(t.type("other").dtype == dtype);
  } else {
    require(category_of(slot->dtype) <= category_of(dtype) && (category_of(dtype) != 1 || item_size(dtype) >= 4) &&
            (slot->form != Slot::Form::kHostTensor || t.rank("self") > 0));
  }
  return {t.as("self", dtype), t.as("other", dtype)};
}

template <Opcode kOpcode, bool kSwapped = false>
Expr comparison(Terms& t) {
  const auto [self, other] = compared(t);
  return kSwapped ? t.apply(kOpcode, other, self) : t.apply(kOpcode, self, other);
}

Expr truth(Terms& t, const char* name) { return t.as(name, DType::kBool); }

template <Opcode kOpcode, bool kBitwise>
Expr of_truths(Terms& t) {
  require(!kBitwise || t.result_type(0).dtype == DType::kBool);
  return t.apply(kOpcode, truth(t, "self"), truth(t, "other"));
}

/// The loop runs over one of the tensors, and stores each in its place.
template <bool kStacks>
Expr side_by_side(Terms& t) {
  constexpr size_t kMostTensors = 4;
  const Operands& tensors = t.tensors("tensors");
  require(!tensors.empty() && tensors.size() <= kMostTensors);
  const Shape& shape = t.shape(tensors.front());
  require(std::ranges::all_of(tensors, [&](Operand tensor) { return t.shape(tensor) == shape; }));
  const int along = wrap_dim(t.integer("dim"), t.rank(tensors.front()) + (kStacks ? 1 : 0));
  t.run_over(shape);
  const Access whole = t.access_along(t.other_dims({}));
  Access place = whole;
  for (int dim = 0; dim < along; ++dim) place.strides[dim] *= std::ssize(tensors);
  Expr last{};
  for (const Operand tensor : tensors) {
    last = t.store(0, t.load(tensor, whole), place);
    place.offset += product(std::span(shape).subspan(along));
  }
  return last;
}

/// `x[mask] = value`
Expr put_where(Terms& t) {
  const Operands& indices = t.tensors("indices");
  require(indices.size() == 1 && t.type(indices.front()).dtype == DType::kBool);
  Ints dims(t.rank(indices.front()));
  std::iota(dims.begin(), dims.end(), 0);
  const Expr value = t.as("values", t.result_type(0).dtype);
  return t.where(t.load(indices.front(), t.access_along(dims)), t.flag("accumulate") ? t["self"] + value : value,
                 t["self"]);
}

/// The steps of runtime/ops/adam_ops.cpp.
Expr adamw(Terms& t) {
  const DType wide = widened(t.result_type(0).dtype);
  t.round_operands_to(wide);
  const Ints all = t.other_dims({});
  const auto own = [&](const char* name) { return t.cast(t.load(name, {t.integer("index"), Ints(all.size())}), wide); };
  const Expr mean = t.apply(Opcode::kLerp, t["mean"], t["grad"], t["mean_weight"]);
  const Expr square = t.apply(Opcode::kMulAdd, t["square_weight"] * t["grad"], t["grad"], t["square"] * t["beta2"]);
  const Expr denominator = t.apply(Opcode::kSqrt, square) / own("corrections") + t["eps"];
  t.give(1, mean, all);
  t.give(2, square, all);
  return t.give(0, t["param"] * t["decay"] - mean * own("step_sizes") / denominator, all);
}

void add_logic_formulas(RuleTable& table) {
  using enum Opcode;
  table.add_formula("eq.Scalar eq.Tensor", comparison<kEqual>);
  table.add_formula("ne.Scalar ne.Tensor", [](Terms& t) { return !comparison<kEqual>(t); });
  table.add_formula("lt.Scalar lt.Tensor", comparison<kLess>);
  table.add_formula("le.Scalar le.Tensor", comparison<kLessEqual>);
  table.add_formula("gt.Scalar gt.Tensor", comparison<kLess, true>);
  table.add_formula("ge.Scalar ge.Tensor", comparison<kLessEqual, true>);
  table.add_formula("isnan", [](Terms& t) {
    const Expr self = t.as("self", t.type("self").dtype);
    return !equal(self, self);
  });
  table.add_formula("logical_and", of_truths<kMin, false>);
  table.add_formula("logical_or", of_truths<kMax, false>);
  table.add_formula("bitwise_and.Tensor", of_truths<kMin, true>);
  table.add_formula("bitwise_or.Tensor", of_truths<kMax, true>);
  table.add_formula("logical_not", [](Terms& t) { return !truth(t, "self"); });
  table.add_formula("bitwise_not", [](Terms& t) {
    return t.result_type(0).dtype == DType::kBool ? !truth(t, "self") : -t["self"] - t.number(1);
  });
  table.add_formula("index_put _index_put_impl", put_where);
  table.add_formula("where.self", [](Terms& t) { return t.where(truth(t, "condition"), t["self"], t["other"]); });
  table.add_formula("masked_fill.Scalar masked_fill.Tensor",
                    [](Terms& t) { return t.where(truth(t, "mask"), t["value"], t["self"]); });
}

}  // namespace

void add_arithmetic_formulas(RuleTable& table) {
  using enum Opcode;
  add_logic_formulas(table);
  table.add_formula(name_of(OpKind::kConvert), [](Terms& t) { return t["self"]; });
  table.add_formula("tutti::adamw", adamw);
  table.add_formula("cat", side_by_side<false>);
  table.add_formula("stack", side_by_side<true>);
  table.add_formula("add.Tensor add.Scalar", [](Terms& t) { return add_scaled(t, t["self"], t["other"]); });
  table.add_formula("sub.Tensor sub.Scalar", [](Terms& t) {
    return t.has("alpha") ? t.apply(kMulAdd, t["other"], -t["alpha"], t["self"]) : t["self"] - t["other"];
  });
  table.add_formula("rsub.Tensor", [](Terms& t) { return t.apply(kMulAdd, t["self"], -t["alpha"], t["other"]); });
  table.add_formula("mul.Tensor mul.Scalar", of_self_and_other<kMul>);
  table.add_formula("div.Tensor div.Scalar", of_self_and_other<kDiv>);
  table.add_formula("maximum", of_self_and_other<kMax>);
  table.add_formula("minimum", of_self_and_other<kMin>);
  table.add_formula("neg", of_self<kNeg>);
  table.add_formula("abs", of_self<kAbs>);
  table.add_formula("sign sgn", of_self<kSign>);
  table.add_formula("floor", of_self<kFloor>);
  table.add_formula("sqrt", of_self<kSqrt>);
  table.add_formula("exp", of_self<kExp>);
  table.add_formula("expm1", of_self<kExpm1>);
  table.add_formula("log", of_self<kLog>);
  table.add_formula("log1p", of_self<kLog1p>);
  table.add_formula("erf", of_self<kErf>);
  table.add_formula("sin", of_self<kSin>);
  table.add_formula("cos", of_self<kCos>);
  table.add_formula("tanh", of_self<kTanh>);
  table.add_formula("sigmoid", of_self<kSigmoid>);
  table.add_formula("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp);
  table.add_formula("reciprocal", [](Terms& t) { return t.number(1) / t["self"]; });
  table.add_formula("rsqrt", [](Terms& t) { return t.number(1) / t.apply(kSqrt, t["self"]); });
  table.add_formula("pow.Tensor_Scalar", [](Terms& t) { return t.apply(kPow, t["self"], t["exponent"]); });
  // `kPow` takes a square root for an exponent of one half, which differs from these at -0 and at -infinity.
  table.add_formula("pow.Scalar pow.Tensor_Tensor", [](Terms& t) {
    const Expr base = t["self"];
    const Expr exponent = t["exponent"];
    const Expr is_root = equal(t.apply(kAbs, exponent), t.number(0.5));
    const Expr is_edge = equal(base, base + base);
    return t.apply(kPow, t.where(t.apply(kMin, is_root, is_edge), t.apply(kAbs, base), base), exponent);
  });
  table.add_formula("lerp.Scalar lerp.Tensor",
                    [](Terms& t) { return t.apply(kLerp, t["self"], t["end"], t["weight"]); });
  table.add_formula("addcmul", [](Terms& t) {
    const Expr first = t.has("value") ? t["value"] * t["tensor1"] : t["tensor1"];
    return t.apply(kMulAdd, first, t["tensor2"], t["self"]);
  });
  table.add_formula("addcdiv", [](Terms& t) { return t["self"] + t["value"] * t["tensor1"] / t["tensor2"]; });
}

}  // namespace tutti
