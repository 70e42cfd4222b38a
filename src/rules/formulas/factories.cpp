// Constants, sequences and random draws, in the very steps of runtime/ops/positional_ops.cpp.
#include "rules/families.h"

namespace tutti {
namespace {

using Expr = Terms::Expr;

/// Each element's index in the whole result, of which the node may make one shard. See `Rule::positional`.
Expr position(Terms& t) {
  const int64_t count = t.result_type(0).numel();
  const Ints window = t.integers("window");
  const int64_t run = window.empty() ? count : window[0] * window[3];
  require(run > 0);
  t.run_over({count / run, run});
  return t.index(window.empty() ? Access{0, {0, 1}} : Access{window[0] * window[2], {window[0] * window[1], 1}});
}

Expr give_all(Terms& t, Expr value) { return t.give(0, value, {0, 1}); }

Expr drawn(Terms& t, Opcode opcode, DType dtype = DType::kLong) {
  const Expr index = position(t);
  return t.random(opcode, dtype, t.as("seed", DType::kLong), index);
}

/// In [0, 1).
Expr unit(Terms& t, DType dtype) {
  const bool is_double = dtype == DType::kDouble;
  const Expr bits = drawn(t, is_double ? Opcode::kBits64 : Opcode::kBits32);
  return t.cast(t.apply(Opcode::kShiftRight, bits, t.number(is_double ? 11 : 8)), dtype) *
         t.number(is_double ? 0x1p-53 : 0x1p-24);
}

DType real_dtype(const Terms& t) {
  require(is_floating(t.result_type(0).dtype));
  return widened(t.result_type(0).dtype);
}

Expr uniform(Terms& t) {
  const DType dtype = t.result_type(0).dtype;
  const Expr fraction = unit(t, real_dtype(t));
  const Expr value = t.rounded(t["low"] + fraction * (t["high"] - t["low"]), dtype);
  return give_all(t, t.where(equal(value, t.as("high", dtype)), t["low"], value));
}

Expr normal(Terms& t) {
  const Expr standard = drawn(t, Opcode::kNormal, real_dtype(t));
  return give_all(t, t["mean"] + standard * t["std"]);
}

Expr exponential(Terms& t) {
  const Expr fraction = unit(t, DType::kDouble);
  return give_all(t, -t.apply(Opcode::kLog1p, -fraction) / t.as("rate", DType::kDouble));
}

Expr bernoulli(Terms& t) {
  const Expr bits = drawn(t, Opcode::kBits32);
  const Expr limit = t.apply(Opcode::kFloor, t.as("p", DType::kDouble) * t.number(0x1p31) + t.number(0.5));
  return give_all(t, t.apply(Opcode::kShiftRight, bits, t.number(1)) < t.cast(limit, DType::kLong));
}

Expr integers(Terms& t) {
  const Expr bits = drawn(t, Opcode::kBits64);
  const Expr least = t.as("least", DType::kLong);
  // All 2^64 values count as 0.
  const Expr count = t.as("most", DType::kLong) - least + t.number(1);
  return give_all(t, least + t.where(count, t.apply(Opcode::kMulHigh, bits, count), bits));
}

Expr arange(Terms& t) {
  const DType dtype = is_floating(t.result_type(0).dtype) ? DType::kDouble : DType::kLong;
  const Expr index = t.cast(position(t), dtype);
  return give_all(t, t.as("start", dtype) + t.as("step", dtype) * index);
}

}  // namespace

void add_factory_formulas(RuleTable& table) {
  table.add_formula(name_of(OpKind::kFull), [](Terms& t) { return t["value"]; });
  table.add_formula("tutti::uniform", uniform);
  table.add_formula("tutti::normal", normal);
  table.add_formula("tutti::exponential", exponential);
  table.add_formula("tutti::bernoulli", bernoulli);
  table.add_formula("tutti::integers", integers);
  table.add_formula("tutti::arange", arange);
}

}  // namespace tutti
