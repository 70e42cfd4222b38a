// A float matrix product. On AMD's processors MKL reaches half of the peak or less, and oneDNN's speed depends much on
// which operand is transposed.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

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
  /// What `out` holds takes the place of the bias.
  bool accumulates = false;
};

/// Whether tutti's products are about as fast on this processor as those of PyTorch's BLAS, or faster.
bool rivals_blas();

/// Whether `multiply` is the faster choice on this machine for a product of these sizes and strides.
bool worth_multiplying(const Product& product);

/// Uses the calling thread's intra-op threads. The bits of the result depend on neither their number nor the strides.
void multiply(const Product& product, Isa isa = best_isa());

TUTTI_FOR_EACH_ISA(Serial<Product>, kProduct)

}  // namespace tutti::kernels
