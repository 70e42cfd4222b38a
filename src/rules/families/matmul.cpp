// Matrix products.
#include "rules/families.h"

namespace tutti {
namespace {

/// `... m k, ... k n -> ... m n`
Dims multiply(Sketch& s, const char* left, const char* right, int rank) {
  const Dims a = s.take(left, rank);
  const Dim n = s.factor(s.size(right, -1));
  s.match(right, part(a, 0, rank - 2) + Dims{a.back(), n});
  s.heavy_flops(2 * s.numel_of(a + Dims{n}));
  const Dims out = part(a, 0, rank - 1) + Dims{n};
  s.result(out);
  return out;
}

void add_to(Sketch& s, const Dims& product) {
  s.broadcast("self", product);
  s.addend("self");
}

}  // namespace

void add_matmul_rules(RuleTable& table) {
  const auto add = [&](std::string_view names, void (*sketch)(Sketch&)) {
    table.add(names, {.sketch = sketch, .any_strides = true});
  };
  add("mm", [](Sketch& s) { multiply(s, "self", "mat2", 2); });
  add("bmm", [](Sketch& s) { multiply(s, "self", "mat2", 3); });
  add("addmm", [](Sketch& s) { add_to(s, multiply(s, "mat1", "mat2", 2)); });
  add("baddbmm", [](Sketch& s) { add_to(s, multiply(s, "batch1", "batch2", 3)); });
}

}  // namespace tutti
