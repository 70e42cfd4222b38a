#include "rules/terms.h"

#include <algorithm>
#include <utility>

namespace tutti {

Terms::Expr Terms::source(const Fusion::Source& source) {
  fusion_.sources.push_back(source);
  return {this, static_cast<int>(fusion_.sources.size()) - 1};
}

Terms::Expr Terms::operator[](const char* name) {
  require(has(name));
  if (const auto* operand = std::get_if<Operand>(node().find(name))) return source(*operand);
  if (const auto* slot = std::get_if<Slot>(node().find(name))) return source(*slot);
  return number(constant(name, 0));
}

Terms::Expr Terms::number(double value) { return source(value); }

Terms::Expr Terms::apply(Opcode opcode, Expr a, std::optional<Expr> b, std::optional<Expr> c) {
  fusion_.formula.terms.push_back({opcode, {a.id, b ? b->id : 0, c ? c->id : 0}});
  return {this, -static_cast<int>(fusion_.formula.terms.size())};
}

Fusion Terms::finish(Expr result) && {
  if (result.id >= 0) result = apply(Opcode::kCopy, result);
  fusion_.formula.outputs = {result.id};
  number_terms(fusion_);
  return std::move(fusion_);
}

void number_terms(Fusion& fusion) {
  Formula& formula = fusion.formula;
  formula.inputs = static_cast<int>(fusion.sources.size());
  const auto number = [&](int& id) { id = id >= 0 ? id : formula.inputs - id - 1; };
  for (Term& term : formula.terms) std::ranges::for_each(term.operands, number);
  std::ranges::for_each(formula.outputs, number);
}

}  // namespace tutti
