// Compiled once for each instruction set, and so under the limits that tile_ops.isa.cpp explains.
//
// Goto's scheme. A tile of the result stays in registers, a strip of `a` in the first-level cache and a block of `b` in
// the second, while the next block of `b` is fetched from memory.

#include "kernels/matmul.h"

#include "kernels/vec.h"

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

using Vec = at::vec::Vectorized<float>;

constexpr int64_t kLanes = Vec::size();
constexpr int64_t kTileRows = 6;
constexpr int64_t kTileColumns = 2 * kLanes;
constexpr int64_t kDepth = 256;
constexpr int64_t kBlockFloats = 32768;
constexpr int64_t kSlabRows = (kProductScratch - kBlockFloats) / kDepth / kTileRows * kTileRows;
constexpr int64_t kLineFloats = 16;

int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

Matrix from(const Matrix& matrix, int64_t row, int64_t column) {
  return {matrix.data + row * matrix.row_stride + column * matrix.column_stride, matrix.row_stride,
          matrix.column_stride};
}

/// Copies `count` columns of `depth` rows into strips of `kWidth` columns, padded with zeros.
template <int64_t kWidth>
void pack(const Matrix& matrix, int64_t depth, int64_t count, float* __restrict packed) {
  const int64_t whole = count / kWidth * kWidth;
  if (matrix.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t first = 0; first < whole; first += kWidth) {
        __builtin_memcpy(packed + first * depth + k * kWidth, from(matrix, k, first).data, kWidth * sizeof(float));
      }
    }
  }
  for (int64_t first = matrix.column_stride == 1 ? whole : 0; first < count; first += kWidth) {
    float* const strip = packed + first * depth;
    const int64_t width = least(kWidth, count - first);
    int64_t k = 0;
    if constexpr (kWidth % kLanes == 0) {
      for (; matrix.row_stride == 1 && width == kWidth && k + kLanes <= depth; k += kLanes) {
        for (int64_t j = 0; j < kWidth; j += kLanes) {
          at::vec::transpose_mxn<float, kLanes, kLanes>(from(matrix, k, first + j).data, matrix.column_stride,
                                                        strip + k * kWidth + j, kWidth);
        }
      }
    }
    for (; k < depth; ++k) {
      const float* const row = from(matrix, k, first).data;
      for (int64_t j = 0; j < kWidth; ++j) strip[k * kWidth + j] = j < width ? row[j * matrix.column_stride] : 0;
    }
  }
}

/// `out = start + a b` for one tile, from packed strips. A `start_stride` of 0 repeats one row.
void tile(int64_t depth, const float* a, const float* b, const float* start, int64_t start_stride, float* out,
          int64_t out_stride) {
  Vec sums[kTileRows][2];
  for (int64_t i = 0; i < kTileRows; ++i) {
    __builtin_prefetch(out + i * out_stride);
    __builtin_prefetch(out + i * out_stride + kTileColumns - 1);
    sums[i][0] = sums[i][1] = Vec(0);
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    const Vec left = Vec::loadu(b + k * kTileColumns);
    const Vec right = Vec::loadu(b + k * kTileColumns + kLanes);
    for (int64_t i = 0; i < kTileRows; ++i) {
      const Vec factor(a[k * kTileRows + i]);
      sums[i][0] = at::vec::fmadd(factor, left, sums[i][0]);
      sums[i][1] = at::vec::fmadd(factor, right, sums[i][1]);
    }
  }
  for (int64_t i = 0; i < kTileRows; ++i) {
    (sums[i][0] + Vec::loadu(start + i * start_stride)).store(out + i * out_stride);
    (sums[i][1] + Vec::loadu(start + i * start_stride + kLanes)).store(out + i * out_stride + kLanes);
  }
}

/// As `tile`, where the result ends before the tile does.
void edge_tile(int64_t depth, const float* a, const float* b, const float* start, int64_t start_stride, float* out,
               int64_t out_stride, int64_t rows, int64_t columns) {
  float whole[kTileRows * kTileColumns] = {};
  for (int64_t i = 0; i < rows; ++i)
    __builtin_memcpy(whole + i * kTileColumns, start + i * start_stride, columns * sizeof(float));
  tile(depth, a, b, whole, kTileColumns, whole, kTileColumns);
  for (int64_t i = 0; i < rows; ++i)
    __builtin_memcpy(out + i * out_stride, whole + i * kTileColumns, columns * sizeof(float));
}

/// Asks for a block of a matrix a few cache lines at a time.
class Prefetcher {
 public:
  Prefetcher(const Matrix& block, int64_t rows, int64_t columns, int64_t turns) : run_(block.data) {
    const bool by_rows = block.column_stride == 1;
    runs_ = rows > 0 && columns > 0 ? (by_rows ? rows : columns) : 0;
    length_ = by_rows ? columns : rows;
    stride_ = by_rows ? block.row_stride : block.column_stride;
    lines_per_turn_ = runs_ * (length_ / kLineFloats + 1) / turns + 1;
  }

  void take_turn() {
    for (int64_t line = 0; line < lines_per_turn_ && runs_ > 0; ++line) {
      __builtin_prefetch(run_ + at_, 0, 2);
      at_ += kLineFloats;
      if (at_ < length_) continue;
      at_ = 0;
      run_ += stride_;
      --runs_;
    }
  }

 private:
  const float* run_;
  int64_t at_ = 0;
  int64_t runs_;
  int64_t length_;
  int64_t stride_;
  int64_t lines_per_turn_;
};

/// Adds the part of the product that one slab of `a`, already packed, has a share in.
void multiply_slab(const Product& product, int64_t k, int64_t depth, const float* slab, float* block) {
  constexpr float kZeros[kTileColumns] = {};
  const int64_t block_columns = kBlockFloats / depth / kTileColumns * kTileColumns;
  for (int64_t first = 0; first < product.columns; first += block_columns) {
    const int64_t columns = least(block_columns, product.columns - first);
    pack<kTileColumns>(from(product.b, k, first), depth, columns, block);

    const bool wraps = first + columns == product.columns;
    const int64_t next_k = wraps ? k + depth : k;
    const int64_t next_first = wraps ? 0 : first + columns;
    Prefetcher next(from(product.b, next_k, next_first), least(depth, product.depth - next_k),
                    least(block_columns, product.columns - next_first),
                    product.rows / kTileRows * (columns / kTileColumns) + 1);

    for (int64_t i = 0; i < product.rows; i += kTileRows) {
      for (int64_t j = 0; j < columns; j += kTileColumns) {
        next.take_turn();
        float* const out = product.out + i * product.out_row_stride + first + j;
        const float* const start = k > 0 ? out : product.bias != nullptr ? product.bias + first + j : kZeros;
        const int64_t start_stride = k > 0 ? product.out_row_stride : 0;
        if (i + kTileRows <= product.rows && j + kTileColumns <= columns) {
          tile(depth, slab + i * depth, block + j * depth, start, start_stride, out, product.out_row_stride);
        } else {
          edge_tile(depth, slab + i * depth, block + j * depth, start, start_stride, out, product.out_row_stride,
                    least(kTileRows, product.rows - i), least(kTileColumns, columns - j));
        }
      }
    }
  }
}

}  // namespace

void multiply_serially(const Product& product, float* scratch) {
  float* const slab = scratch + kBlockFloats;
  // Even steps, so that the last is not too short to repay its pass over the result.
  const int64_t steps = (product.depth + kDepth - 1) / kDepth;
  const int64_t step = ((product.depth + steps - 1) / steps + kLineFloats - 1) / kLineFloats * kLineFloats;
  for (int64_t first = 0; first < product.rows; first += kSlabRows) {
    Product part = product;
    part.rows = least(kSlabRows, product.rows - first);
    part.out += first * product.out_row_stride;
    for (int64_t k = 0; k < product.depth; k += step) {
      const int64_t depth = least(step, product.depth - k);
      const Matrix a = from(product.a, first, k);
      pack<kTileRows>({a.data, a.column_stride, a.row_stride}, depth, part.rows, slab);
      multiply_slab(part, k, depth, slab, scratch);
    }
  }
}

}  // namespace tutti::kernels::CPU_CAPABILITY
