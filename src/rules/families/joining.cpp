// Ops that put several tensors side by side.
#include "rules/families.h"

namespace tutti {
namespace {

void cat(RuleBuilder& s) {
  Operands tensors = s.tensors("tensors");
  // `cat` passes over one-dimensional empty tensors, whatever the rank of the others.
  std::erase_if(tensors, [&](Operand tensor) { return s.shape(tensor) == Shape{0}; });
  require(!tensors.empty());
  Dims dims = s.factors(s.shape(tensors.front()));
  const int along = wrap_dim(s.integer("dim"), s.rank(tensors.front()));
  s.fix(dims[along]);
  int64_t total = 0;
  for (const Operand tensor : tensors) {
    dims[along] = s.fixed(s.size(tensor, along));
    s.match(tensor, dims);
    total += s.size(tensor, along);
  }
  dims[along] = s.fixed(total);
  s.result(dims);
}

void stack(RuleBuilder& s) {
  const Operands& tensors = s.tensors("tensors");
  require(!tensors.empty());
  Dims dims = s.take(tensors.front());
  for (const Operand tensor : tensors) s.match(tensor, dims);
  dims.insert(dims.begin() + wrap_dim(s.integer("dim"), s.rank(tensors.front()) + 1), s.fixed(std::ssize(tensors)));
  s.result(dims);
}

}  // namespace

void add_joining_rules(RuleTable& table) {
  table.add("cat", {.describe = cat, .channels_last = true});
  table.add("stack", {.describe = stack});
}

}  // namespace tutti
