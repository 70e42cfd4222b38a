// The inner loop of every matmul: all rows of one matrix times a few vectors' width of another. Only the files that
// are compiled once for each instruction set include this.
#pragma once

#include "kernels/matmul.h"
#include "kernels/vec.h"

namespace tutti::kernels::CPU_CAPABILITY {

using Vec = at::vec::Vectorized<float>;

constexpr int64_t kLanes = Vec::size();
constexpr int64_t kLineFloats = 16;
/// A tile of the result, which stays in registers, is so many rows by so many vectors.
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kPanelColumns = kTileVectors * kLanes;

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t steps_in(int64_t length, int64_t step) { return (length + step - 1) / step; }
inline int64_t round_up(int64_t length, int64_t unit) { return steps_in(length, unit) * unit; }

/// The length of the fewest even steps of at most about `most`, so that the last is not too short to repay its set-up.
inline int64_t even_step(int64_t length, int64_t most, int64_t unit) {
  return round_up(steps_in(length, steps_in(length, most)), unit);
}

/// A row length that is an odd number of cache lines, so that a column doesn't crowd into a few sets of the cache.
constexpr int64_t padded(int64_t floats) { return (steps_in(floats, kLineFloats) | 1) * kLineFloats; }

inline Matrix from(const Matrix& matrix, int64_t row, int64_t column) {
  return {matrix.data + row * matrix.row_stride + column * matrix.column_stride, matrix.row_stride,
          matrix.column_stride};
}

/// The next `count` floats, or a vector's worth if that is less. The other lanes are zeros.
inline Vec load_up_to(const float* data, int64_t count) {
  return count >= kLanes ? Vec::loadu(data) : Vec::loadu(data, count);
}

inline void store_up_to(const Vec& vector, float* data, int64_t count) {
  count >= kLanes ? vector.store(data) : vector.store(data, static_cast<int>(count));
}

/// Memory that will be needed next: `runs` stretches of `length` floats, `stride` apart.
struct Upcoming {
  const float* data = nullptr;
  int64_t runs = 0;
  int64_t length = 0;
  int64_t stride = 0;
};

/// `out = start + a b`, where `b` has at most `kPanelColumns` columns.
struct Panel {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;
  /// Its rows are read in whole vectors.
  const float* b = nullptr;
  int64_t b_stride = kPanelColumns;
  float* out = nullptr;
  int64_t out_stride = 0;
  /// Null for zeros. A stride of 0 repeats one row.
  const float* start = nullptr;
  int64_t start_stride = 0;
  /// Fetched into the second-level cache meanwhile.
  Upcoming upcoming{};
};

void matmul_panel(const Panel& panel);

/// Enough working memory for any matmul of at most so many rows and so deep.
int64_t matmul_scratch_up_to(int64_t rows, int64_t depth);

/// Copies a matrix into rows that are `stride` apart, and pads each with zeros to whole vectors.
void pack(const Matrix& matrix, int64_t rows, int64_t columns, float* packed, int64_t stride);

}  // namespace tutti::kernels::CPU_CAPABILITY
