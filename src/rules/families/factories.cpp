// Ops that make a tensor from nothing.
#include "rules/families.h"

namespace tutti {
namespace {

void sized(Sketch& s) {
  const Dims dims = s.factors(s.integers("size"));
  s.size_arg("size", dims);
  s.result(dims);
}

}  // namespace

void add_factory_rules(RuleTable& table) {
  table.add(ops::kFull, {.sketch = sized, .formula = [](Terms& t) { return t["value"]; }});
}

}  // namespace tutti
