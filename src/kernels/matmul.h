// A float matrix product for AMD's processors, on which MKL reaches about 60% of the peak and oneDNN's speed depends
// much on which operand is transposed.
#pragma once

#include <cstdint>

#include "kernels/elementwise.h"

namespace tutti::kernels {

struct Matrix {
  const float* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

/// `out = a b + bias`, where `a` is rows x depth and `b` is depth x columns. No size is 0.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;
  Matrix b;
  /// One for each column, or null.
  const float* bias = nullptr;
  float* out = nullptr;
  int64_t out_row_stride = 0;
};

/// Whether `multiply` is the faster choice on this machine for a product of these sizes and strides.
bool worth_multiplying(const Product& product);

/// Uses the calling thread's intra-op threads. The bits of the result depend on neither their number nor the strides.
void multiply(const Product& product, Isa isa = best_isa());

/// The floats of working memory that one thread needs, aligned to 64 bytes.
constexpr int64_t kProductScratch = int64_t{1} << 19;

// NOLINTBEGIN(readability-identifier-naming): ATen's names for the instruction sets
namespace DEFAULT {
void multiply_serially(const Product& product, float* scratch);
}
namespace AVX2 {
void multiply_serially(const Product& product, float* scratch);
}
namespace AVX512 {
void multiply_serially(const Product& product, float* scratch);
}
// NOLINTEND(readability-identifier-naming)

}  // namespace tutti::kernels
