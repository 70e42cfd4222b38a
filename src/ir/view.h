// Turns a view's strides back into reshape, slice, permute and expand, which the planner can split.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "ir/type.h"

namespace tutti {

/// A slice of several dimensions at once.
struct Window {
  Ints dims;
  Ints lengths;
  Ints steps;
  /// The first index of each of `dims`, as one number whose digits have those dimensions' sizes as their bases.
  /// It is one of a launch's numbers, so that a window that moves keeps its plan.
  int64_t start = 0;
};

/// Reshape the flat storage to `base`, take `window`, and reshape that to `packed`. Dimension `order[i]` of the view is
/// then dimension `i` of that, expanded if the view repeats it.
struct ViewPath {
  Shape base;
  Window window;
  Shape packed;
  /// As `Type::order`.
  Ints order;
};

/// The path to a non-empty view that lies within a storage of `numel` elements. There is none if the view's
/// dimensions overlap or interleave, as those of `unfold` may.
std::optional<ViewPath> decode_view(int64_t numel, std::span<const int64_t> sizes, std::span<const int64_t> strides,
                                    int64_t offset);

/// `shape` with the dimensions of `window` cut to their lengths.
Shape windowed(Shape shape, const Window& window);

/// Element `i` of the result is element `order[i]` of `values`. An empty order changes nothing.
Ints permuted(const Ints& values, const Ints& order);

/// The order that undoes `order`.
Ints inverse(const Ints& order);

}  // namespace tutti
