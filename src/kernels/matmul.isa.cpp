// Compiled once for each instruction set, and so under the limits that tile_ops.isa.cpp explains.
//
// Goto's scheme. A tile of the result stays in registers, and a slab of `a` and a panel of `b` in the second-level
// cache, while the next panel is fetched from memory.

#include "kernels/matmul.h"

#include "kernels/panel.h"

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

constexpr int64_t kDepth = 384;
constexpr int64_t kSlabRows = 256;
constexpr int64_t kSlabStride = padded(kDepth);

/// Asks for upcoming memory one cache line at a time.
struct Prefetcher {
  Upcoming rest;
  int64_t at = 0;

  void take_turn() {
    if (rest.runs == 0) return;
    __builtin_prefetch(rest.data + at, 0, 2);
    at += kLineFloats;
    if (at < rest.length) return;
    at = 0;
    rest.data += rest.stride;
    --rest.runs;
  }
};

/// `kPacked` makes the strides constants, which spares registers and address arithmetic.
template <int kRows, int kVectors, bool kPacked = false>
[[gnu::noinline, gnu::flatten]] void tile(const Panel& panel, int64_t row, Prefetcher& shared) {
  constexpr int kUnrolled = 4;
  const int64_t out_stride = panel.out_stride;
  float* const out = panel.out + row * out_stride;
  Vec sums[kRows][kVectors];
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) {
      __builtin_prefetch(out + i * out_stride + j * kLanes);
      sums[i][j] = Vec(0);
    }
  }
  const float* a = from(panel.a, row, 0).data;
  const float* b = panel.b;
  const int64_t down = kPacked ? kSlabStride : panel.a.row_stride;
  const int64_t across = kPacked ? 1 : panel.a.column_stride;
  const int64_t b_stride = kPacked ? kPanelColumns : panel.b_stride;
  const auto step = [&] {
    Vec factors[kVectors];
    for (int j = 0; j < kVectors; ++j) factors[j] = Vec::loadu(b + j * kLanes);
    for (int i = 0; i < kRows; ++i) {
      const Vec factor(a[i * down]);
      for (int j = 0; j < kVectors; ++j) sums[i][j] = at::vec::fmadd(factor, factors[j], sums[i][j]);
    }
    a += across;
    b += b_stride;
  };
  Prefetcher prefetcher = shared;
  int64_t left = panel.depth;
  for (; left >= kUnrolled; left -= kUnrolled) {
    prefetcher.take_turn();
#pragma GCC unroll 4
    for (int k = 0; k < kUnrolled; ++k) step();
  }
  for (; left > 0; --left) step();
  shared = prefetcher;

  const int64_t last_lanes = panel.columns - (kVectors - 1) * kLanes;
  const float* const start = panel.start;
  const int64_t start_stride = panel.start_stride;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const int64_t lanes = j + 1 < kVectors ? kLanes : last_lanes;
      Vec sum = sums[i][j];
      if (start != nullptr) sum = sum + load_up_to(start + (row + i) * start_stride + j * kLanes, lanes);
      store_up_to(sum, out + i * out_stride + j * kLanes, lanes);
    }
  }
}

/// The rows from `row` on, in the largest tiles that fit.
template <int kRows, int kVectors>
void tiles(const Panel& panel, int64_t row, Prefetcher& prefetcher) {
  // Two tiles of four rows keep the arithmetic busier than one of six and one of two.
  const int64_t spared = kRows == kTileRows && panel.rows % kTileRows == 2 ? 8 : 0;
  constexpr bool kIsLargest = kRows == kTileRows && kVectors == kTileVectors;
  const bool is_packed =
      panel.a.row_stride == kSlabStride && panel.a.column_stride == 1 && panel.b_stride == kPanelColumns;
  const auto run = is_packed ? tile<kRows, kVectors, kIsLargest> : tile<kRows, kVectors>;
  for (; row + kRows + spared <= panel.rows; row += kRows) run(panel, row, prefetcher);
  if constexpr (kRows > 1) tiles<kRows == 6 ? 4 : kRows / 2, kVectors>(panel, row, prefetcher);
}

template <int kVectors>
void narrowest(const Panel& panel) {
  if constexpr (kVectors > 1) {
    if (panel.columns <= (kVectors - 1) * kLanes) return narrowest<kVectors - 1>(panel);
  }
  Prefetcher prefetcher{panel.upcoming};
  tiles<kTileRows, kVectors>(panel, 0, prefetcher);
}

Upcoming memory_of(const Matrix& block, int64_t rows, int64_t columns) {
  if (rows <= 0 || columns <= 0) return {};
  if (block.column_stride == 1) return {block.data, rows, columns, block.row_stride};
  return block.row_stride == 1 ? Upcoming{block.data, columns, rows, block.column_stride} : Upcoming{};
}

/// Adds what `depth` columns of `a`, from the `k`th on, contribute to the result.
void matmul_slab(const MatmulArgs& args, int64_t k, int64_t depth, const Matrix& slab, float* packed) {
  for (int64_t first = 0; first < args.columns; first += kPanelColumns) {
    const int64_t columns = least(kPanelColumns, args.columns - first);
    Panel panel{args.rows, columns, depth, slab, packed, kPanelColumns, args.out + first, args.out_row_stride};
    const Matrix b = from(args.b, k, first);
    if (args.rows <= 2 * kTileRows && b.column_stride == 1 && columns % kLanes == 0) {
      panel.b = b.data;
      panel.b_stride = b.row_stride;
    } else {
      pack(b, depth, columns, packed, kPanelColumns);
    }
    if (k > 0 || args.accumulates) {
      panel.start = panel.out;
      panel.start_stride = panel.out_stride;
    } else if (args.bias != nullptr) {
      panel.start = args.bias + first;
    }
    const bool wraps = first + columns == args.columns;
    const int64_t next_k = wraps ? k + depth : k;
    const int64_t next_first = wraps ? 0 : first + columns;
    panel.upcoming = memory_of(from(args.b, next_k, next_first), least(depth, args.depth - next_k),
                               least(kPanelColumns, args.columns - next_first));
    matmul_panel(panel);
  }
}

struct Blocking {
  explicit Blocking(const MatmulArgs& args)
      : depth(even_step(args.depth, kDepth, kLineFloats)), rows(even_step(args.rows, kSlabRows, kTileRows)) {}

  int64_t depth;
  int64_t rows;
};

int64_t scratch_for(const MatmulArgs& args) {
  const Blocking blocking(args);
  return blocking.depth * kPanelColumns + blocking.rows * kSlabStride;
}

void serial_matmul(const MatmulArgs& args, float* scratch) {
  const Blocking blocking(args);
  float* const slab = scratch + blocking.depth * kPanelColumns;
  // What is read once or twice is not worth a copy.
  const bool packs = args.a.column_stride != 1 || args.columns > 2 * kPanelColumns;
  for (int64_t first = 0; first < args.rows; first += blocking.rows) {
    MatmulArgs part = args;
    part.rows = least(blocking.rows, args.rows - first);
    part.out += first * args.out_row_stride;
    for (int64_t k = 0; k < args.depth; k += blocking.depth) {
      const int64_t depth = least(blocking.depth, args.depth - k);
      const Matrix a = from(args.a, first, k);
      if (packs) pack(a, part.rows, depth, slab, kSlabStride);
      matmul_slab(part, k, depth, packs ? Matrix{slab, kSlabStride, 1} : a, scratch);
    }
  }
}

}  // namespace

void matmul_panel(const Panel& panel) { narrowest<kTileVectors>(panel); }

int64_t matmul_scratch_up_to(int64_t rows, int64_t depth) {
  return scratch_for({.rows = least(rows, kSlabRows), .depth = least(depth, kDepth), .a = {}, .b = {}});
}

[[gnu::flatten]] void pack(const Matrix& matrix, int64_t rows, int64_t columns, float* packed, int64_t stride) {
  if (matrix.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      const float* const row = matrix.data + i * matrix.row_stride;
      for (int64_t j = 0; j < columns; j += kLanes) load_up_to(row + j, columns - j).store(packed + i * stride + j);
    }
    return;
  }
  const int64_t whole_rows = matrix.row_stride == 1 ? rows / kLanes * kLanes : 0;
  for (int64_t j = 0; j < columns; j += kLanes) {
    const int64_t lanes = least(kLanes, columns - j);
    int64_t i = 0;
    for (; i < whole_rows && lanes == kLanes; i += kLanes) {
      at::vec::transpose_mxn<float, kLanes, kLanes>(from(matrix, i, j).data, matrix.column_stride,
                                                    packed + i * stride + j, stride);
    }
    for (; i < rows; ++i) {
      float* const to = packed + i * stride + j;
      Vec(0).store(to);
      for (int64_t lane = 0; lane < lanes; ++lane) to[lane] = *from(matrix, i, j + lane).data;
    }
  }
}

constinit const Serial<MatmulArgs> kMatmul{scratch_for, serial_matmul};

}  // namespace tutti::kernels::CPU_CAPABILITY
