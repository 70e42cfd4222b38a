// Fused attention over batch x heads x positions x features.
#include "rules/families.h"

namespace tutti {
namespace {

struct AttentionDims {
  Dims query;
  Dims key;
  double flops;
};

AttentionDims attention_dims(Sketch& s) {
  const Dims query = s.take("query", 4);
  s.fix(part(query, 2, 4));
  // With grouped queries, several of their heads share one of the keys'.
  const bool grouped = s.size("key", 1) != s.size("query", 1);
  if (grouped) s.fix(query[1]);
  const Dims key{query[0], grouped ? s.fixed(s.size("key", 1)) : query[1], s.fixed(s.size("key", 2)), query[3]};
  s.match("key", key);
  s.match("value", key);
  s.broadcast("bias", {query[0], query[1], query[2], key[2]});
  return {query, key, 4 * s.numel_of(query + Dims{key[2]})};
}

void attention(Sketch& s) {
  const AttentionDims dims = attention_dims(s);
  s.result(dims.query);
  s.result(part(dims.query, 0, 3));
  s.heavy_flops(dims.flops, Work::kAttention);
}

void attention_backward(Sketch& s) {
  const AttentionDims dims = attention_dims(s);
  s.match("grad", dims.query);
  s.match("out", dims.query);
  s.match("logsumexp", part(dims.query, 0, 3));
  s.result(dims.query);
  s.result(dims.key);
  s.result(dims.key);
  s.heavy_flops(2.5 * dims.flops, Work::kAttention);
}

}  // namespace

void add_attention_rules(RuleTable& table) {
  table.add("tutti::attention", {.sketch = attention});
  table.add("tutti::attention_backward", {.sketch = attention_backward});
}

}  // namespace tutti
