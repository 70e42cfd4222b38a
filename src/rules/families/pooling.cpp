// Pooling and unpooling. ATen does the one-dimensional kinds with the two-dimensional ones.
#include "rules/families.h"
#include "rules/families/shapes.h"

namespace tutti {
namespace {

enum class Gives : uint8_t { kValues, kValuesAndIndices };

void give(Sketch& s, const Dims& out, Gives gives) {
  s.result(out);
  if (gives == Gives::kValuesAndIndices) s.result(out);
}

template <int kSpatial, Gives kGives>
void pool(Sketch& s) {
  const Dims in = take_planes(s, "self", kSpatial);
  const Dims out = resized(s, in, window_counts(s, last_sizes(s, "self", kSpatial)));
  give(s, out, kGives);
  s.flops(s.numel_of(out) * static_cast<double>(product(s.integers("kernel_size", kSpatial))));
}

template <int kSpatial, Gives kGives>
void adaptive_pool(Sketch& s) {
  give(s, resized(s, take_planes(s, "self", kSpatial), s.integers("output_size", kSpatial)), kGives);
}

template <int kSpatial>
void fractional_pool(Sketch& s) {
  const Dims in = take_planes(s, "self", kSpatial);
  s.match("random_samples", part(in, 0, 2) + Dims{s.fixed(kSpatial)});
  give(s, resized(s, in, s.integers("output_size", kSpatial)), Gives::kValuesAndIndices);
}

template <int kSpatial>
void unpool(Sketch& s) {
  const Dims in = take_planes(s, "self", kSpatial);
  s.match("indices", in);
  s.result(resized(s, in, s.integers("output_size", kSpatial)));
}

}  // namespace

void add_pooling_rules(RuleTable& table) {
  using enum Gives;
  table.add("avg_pool2d", {.sketch = pool<2, kValues>, .channels_last = true});
  table.add("avg_pool3d", {.sketch = pool<3, kValues>});
  table.add("max_pool2d_with_indices", {.sketch = pool<2, kValuesAndIndices>, .channels_last = true});
  table.add("max_pool3d_with_indices", {.sketch = pool<3, kValuesAndIndices>});
  table.add("_adaptive_avg_pool2d", {.sketch = adaptive_pool<2, kValues>, .channels_last = true});
  table.add("_adaptive_avg_pool3d", {.sketch = adaptive_pool<3, kValues>});
  table.add("adaptive_max_pool2d", {.sketch = adaptive_pool<2, kValuesAndIndices>, .channels_last = true});
  table.add("adaptive_max_pool3d", {.sketch = adaptive_pool<3, kValuesAndIndices>});
  table.add("fractional_max_pool2d", {.sketch = fractional_pool<2>});
  table.add("fractional_max_pool3d", {.sketch = fractional_pool<3>});
  table.add("max_unpool2d", {.sketch = unpool<2>, .fallible = true});
  table.add("max_unpool3d", {.sketch = unpool<3>, .fallible = true});
  const auto backward = [](Sketch& s) { planes_backward(s, 2); };
  table.add(
      "avg_pool2d_backward max_pool2d_with_indices_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward",
      {.sketch = backward, .channels_last = true});
  table.add("fractional_max_pool2d_backward", {.sketch = backward});
  table.add(
      "avg_pool3d_backward max_pool3d_with_indices_backward _adaptive_avg_pool3d_backward "
      "adaptive_max_pool3d_backward fractional_max_pool3d_backward",
      {.sketch = [](Sketch& s) { planes_backward(s, 3); }});
}

}  // namespace tutti
