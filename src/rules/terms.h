// The builder with which a rule writes its op as a loop, so that it can be fused with its neighbours.
#pragma once

#include <optional>
#include <vector>

#include "ir/loop.h"
#include "rules/call_view.h"

namespace tutti {

/// By default the loop runs over the first result, and operands are rounded to its dtype. Like `describe`, a formula
/// declines what it doesn't cover.
class Terms : public CallView {
 public:
  struct Expr {
    Terms* terms;
    int id;
  };

  /// `results` has none for a result that is undefined.
  Terms(const Node& node, std::span<const Type> operands, std::span<const std::optional<Type>> results);

  bool wants(int result) const { return results_[result].has_value(); }
  const Type& result_type(int result) const;

  /// These two come before any term.
  void run_over(Shape sizes);
  void round_operands_to(DType dtype) { common_ = dtype; }

  /// A scalar argument, or a tensor that is broadcast.
  Expr operator[](const char* name);
  /// A tensor whose elements run along these dimensions of the loop. It is not rounded.
  Expr along(const char* name, const Ints& dims);
  /// An argument in this dtype, whatever that of the others.
  Expr as(const char* name, DType dtype);
  Expr load(Tensor tensor, Access access);
  Expr index(Access access);

  Expr number(double value);
  /// For a constant that depends on sizes.
  Expr argument(double value);

  /// Operands take the dtype of the first that is no constant.
  Expr apply(Opcode opcode, Expr a, std::optional<Expr> b = std::nullopt, std::optional<Expr> c = std::nullopt);
  Expr where(Expr condition, Expr then, Expr otherwise);
  Expr random(Opcode opcode, DType dtype, Expr seed, Expr position);
  Expr reduce(Opcode opcode, Expr value, const Ints& dims);
  Expr sum(Expr value, const Ints& dims) { return reduce(Opcode::kSum, value, dims); }
  Expr cast(Expr value, DType dtype);
  /// Rounded to `dtype`, and then fit for arithmetic.
  Expr rounded(Expr value, DType dtype) { return cast(cast(value, dtype), arithmetic_dtype(dtype)); }

  /// Contiguous along these dimensions of the loop.
  Access access_along(const Ints& dims) const;
  /// The loop's dimensions but these.
  Ints other_dims(const Ints& dims) const;
  double count(const Ints& dims) const;

  /// Stores a result if it is wanted. Returns it as the op's caller would read it.
  Expr give(int result, Expr value, const Ints& dims) { return store(result, value, access_along(dims)); }
  Expr store(int result, Expr value, Access access);

  /// `last` is what the formula has returned. Unless that has given results itself, it is the first result.
  Loop finish(Expr last) &&;

  /// Whether it has only broadcast its operands to its one result.
  bool is_elementwise() const { return is_elementwise_; }

 private:
  Expr add(TypedTerm term) { return {this, loop_.add(std::move(term))}; }
  Expr read(const char* name, DType dtype);
  Access broadcast(const Shape& shape) const;
  DType dtype_of(Expr value) const { return loop_.terms[value.id].dtype; }
  bool is_constant(Expr value) const { return loop_.terms[value.id].opcode >= Opcode::kArgument; }

  std::span<const std::optional<Type>> results_;
  DType common_ = DType::kFloat;
  bool is_elementwise_ = true;
  Loop loop_;
};

/// While a fusion is built its sources have ids from 0 up and its terms from -1 down, since the number of sources is
/// known only at the end. This gives the terms the numbers that a `Formula` wants.
void number_terms(Fusion& fusion);

inline Terms::Expr operator+(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kAdd, a, b); }
inline Terms::Expr operator-(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kSub, a, b); }
inline Terms::Expr operator*(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kMul, a, b); }
inline Terms::Expr operator/(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kDiv, a, b); }
inline Terms::Expr operator-(Terms::Expr a) { return a.terms->apply(Opcode::kNeg, a); }
inline Terms::Expr operator<(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kLess, a, b); }
inline Terms::Expr operator<=(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kLessEqual, a, b); }
inline Terms::Expr equal(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kEqual, a, b); }
inline Terms::Expr operator!(Terms::Expr a) { return equal(a, a.terms->number(0)); }

}  // namespace tutti
