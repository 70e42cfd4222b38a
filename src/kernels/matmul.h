// A float matmul. On AMD's processors MKL reaches half of the peak or less, and oneDNN's speed depends much on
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
struct MatmulArgs {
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

/// Whether tutti's matmuls are about as fast on this processor as those of PyTorch's BLAS, or faster.
bool rivals_blas();

/// Whether `matmul` is the faster choice on this machine for these sizes and strides.
bool prefers_own_matmul(const MatmulArgs& args);

/// Uses the calling thread's intra-op threads. The bits of the result depend on neither their number nor the strides.
void matmul(const MatmulArgs& args, Isa isa = best_isa());

TUTTI_FOR_EACH_ISA(Serial<MatmulArgs>, kMatmul)

}  // namespace tutti::kernels
