#include "ir/view.h"

#include <numeric>

namespace tutti {
namespace {

/// Neighbouring dimensions of a view that step through the storage as one.
struct Run {
  int64_t length;
  int64_t stride;
};

/// Appends an axis of the storage, of which the view sees `length` indices.
void add_axis(ViewPath& path, int64_t size, int64_t start, int64_t length, int64_t step) {
  if (length == size) {
    if (size > 1) path.base.push_back(size);
    return;
  }
  // A slice of whole blocks leaves the blocks' own axis uncut, and so free to be split. This is what keeps the batch
  // splittable in `qkv[1]`, where it follows the index in memory.
  const int64_t block = step == 1 ? std::gcd(size, std::gcd(start, length)) : 1;
  path.window.dims.push_back(std::ssize(path.base));
  path.window.lengths.push_back(length / block);
  path.window.steps.push_back(step);
  path.window.start = path.window.start * (size / block) + start / block;
  path.base.push_back(size / block);
  if (block > 1) path.base.push_back(block);
}

}  // namespace

std::optional<ViewPath> decode_view(int64_t numel, std::span<const int64_t> sizes, std::span<const int64_t> strides,
                                    int64_t offset) {
  ViewPath path;
  path.order = order_of(sizes, strides);
  path.packed.assign(sizes.size(), 1);
  std::vector<Run> runs;
  for (size_t place = 0; place < sizes.size(); ++place) {
    const size_t dim = path.order.empty() ? place : path.order[place];
    if (sizes[dim] == 1 || strides[dim] == 0) continue;
    path.packed[place] = sizes[dim];
    if (!runs.empty() && runs.back().stride == sizes[dim] * strides[dim]) {
      runs.back() = {runs.back().length * sizes[dim], strides[dim]};
    } else {
      runs.push_back({sizes[dim], strides[dim]});
    }
  }

  int64_t span = numel;  // the elements in one index of the previous axis
  for (const auto& [length, stride] : runs) {
    const int64_t unit = std::gcd(span, stride);
    const int64_t size = span / unit;
    const int64_t start = offset % span / unit;
    const int64_t step = stride / unit;
    if (start + (length - 1) * step >= size) return std::nullopt;
    add_axis(path, size, start, length, step);
    span = unit;
  }
  add_axis(path, span, offset % span, 1, 1);
  return path;
}

Shape windowed(Shape shape, const Window& window) {
  for (size_t i = 0; i < window.dims.size(); ++i) shape[window.dims[i]] = window.lengths[i];
  return shape;
}

Ints permuted(const Ints& values, const Ints& order) {
  Ints result = values;
  for (size_t i = 0; i < order.size(); ++i) result[i] = values[order[i]];
  return result;
}

Ints inverse(const Ints& order) {
  Ints result(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) result[order[i]] = i;
  return result;
}

}  // namespace tutti
