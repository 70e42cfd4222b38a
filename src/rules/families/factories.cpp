// Ops that make a tensor from nothing.
#include <algorithm>

#include "rules/families.h"

namespace tutti {
namespace {

void sized(RuleBuilder& s) {
  const Dims dims = s.factors(s.integers("size"));
  s.size_arg("size", dims);
  s.result(dims);
}

void drawn(RuleBuilder& s) {
  constexpr double kFlopsPerDraw = 16;
  sized(s);
  s.flops(kFlopsPerDraw * static_cast<double>(product(s.integers("size"))));
}

template <bool kLower>
void triangle_indices(RuleBuilder& s) {
  const int64_t rows = s.integer("row");
  const int64_t columns = s.integer("col");
  require(rows >= 0 && columns >= 0);
  const int64_t offset = std::clamp(s.integer("offset", 0), -rows, columns);
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t on_the_left = std::clamp<int64_t>(row + offset + (kLower ? 1 : 0), 0, columns);
    count += kLower ? on_the_left : columns - on_the_left;
  }
  s.result({s.fixed(2), s.fixed(count)});
}

}  // namespace

void add_factory_rules(RuleTable& table) {
  table.add(name_of(OpKind::kFull), {.describe = sized});
  table.add("tutti::uniform tutti::normal tutti::exponential tutti::bernoulli tutti::integers",
            {.describe = drawn, .positional = true});
  table.add("tutti::checked",
            {.describe = [](RuleBuilder& s) { s.result(s.take("self")); }, .any_strides = true, .fallible = true});
  table.add("tutti::arange", {.describe = sized, .positional = true});
  table.add("tutti::linspace",
            {.describe = [](RuleBuilder& s) { s.result(s.factors(s.integers("size"), Splittable::kNever)); }});
  table.add("tril_indices", {.describe = triangle_indices<true>});
  table.add("triu_indices", {.describe = triangle_indices<false>});
}

}  // namespace tutti
