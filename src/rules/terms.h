// The pen with which a rule writes an elementwise op as a formula, so that it can be fused with its neighbours.
#pragma once

#include <optional>
#include <vector>

#include "rules/call_view.h"

namespace tutti {

class Terms : public CallView {
 public:
  /// An input or the result of a term.
  struct Expr {
    Terms* terms;
    int id;
  };

  using CallView::CallView;

  /// A tensor or scalar argument.
  Expr operator[](const char* name);
  Expr number(double value);
  Expr apply(Opcode opcode, Expr a, std::optional<Expr> b = std::nullopt, std::optional<Expr> c = std::nullopt);

  Fusion finish(Expr result) &&;

 private:
  Expr source(const Fusion::Source& source);

  Fusion fusion_;
};

/// While a fusion is built its sources have ids from 0 up and its terms from -1 down, since the number of sources is
/// known only at the end. This gives the terms the numbers that a `Formula` wants.
void number_terms(Fusion& fusion);

inline Terms::Expr operator+(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kAdd, a, b); }
inline Terms::Expr operator-(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kSub, a, b); }
inline Terms::Expr operator*(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kMul, a, b); }
inline Terms::Expr operator/(Terms::Expr a, Terms::Expr b) { return a.terms->apply(Opcode::kDiv, a, b); }
inline Terms::Expr operator-(Terms::Expr a) { return a.terms->apply(Opcode::kNeg, a); }

}  // namespace tutti
