// Reads a strided input in the order in which the outputs lie in memory.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>

#include "kernels/elementwise.h"
#include "kernels/tile_ops.h"

namespace tutti::kernels {

/// The dimensions of a loop that are longer than 1, from the outputs' innermost to their outermost.
using DimOrder = c10::SmallVector<int, 8>;

DimOrder memory_order(const Loop& loop);

/// How an input's address moves along the outputs, in the fewest dimensions, innermost first.
class Walk {
 public:
  Walk(const Loop& loop, const DimOrder& order, const Array& input);

  /// One value serves every element.
  bool is_uniform() const { return dims_.empty() || (dims_.size() == 1 && dims_[0].stride == 0); }
  /// It lies as the outputs do.
  bool is_contiguous() const { return dims_.size() == 1 && dims_[0].stride == 1; }

  /// The elements repeat after so many.
  int64_t period() const { return period_; }

  /// The `count` elements from the `start`th on, side by side: where they are if they lie so, else in `buffer`.
  template <typename T>
  const T* gather(const TileOps& ops, int64_t start, int64_t count, T* buffer) const;

 private:
  struct Dim {
    int64_t size;
    int64_t stride;
  };

  template <typename T>
  void copy(const TileOps& ops, int64_t start, int64_t count, T* out) const;
  int64_t offset_of(int64_t index, size_t first_dim) const;

  const void* data_;
  c10::SmallVector<Dim, 4> dims_;
  int64_t period_ = 1;
};

}  // namespace tutti::kernels
