// Ops that look elements up by index.
#include "rules/families.h"

namespace tutti {
namespace {

void embedding(Sketch& s) {
  const Dims table = s.take("weight", 2);
  s.fix(table[0]);
  const Dims out = s.take("indices") + Dims{table[1]};
  s.result(out);
  s.flops(s.numel_of(out));
}

void embedding_backward(Sketch& s) {
  const Dims indices = s.take("indices");
  if (s.flag("scale_grad_by_freq")) s.fix(indices);
  const Dim features = s.factor(s.size("grad_output", -1));
  s.match("grad_output", indices + Dims{features});
  s.result({s.fixed(s.integer("num_weights")), features});
}

}  // namespace

void add_indexing_rules(RuleTable& table) {
  table.add("embedding", {.sketch = embedding, .fallible = true});
  table.add("embedding_dense_backward", {.sketch = embedding_backward, .fallible = true});
}

}  // namespace tutti
