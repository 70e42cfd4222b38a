// Sums down the columns of float matrices, which are BatchNorm's statistics where the channels come last.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

namespace tutti::kernels {

/// A matrix whose rows follow each other in memory, less a value for each column.
struct Centred {
  const float* data = nullptr;
  /// Null for zeros.
  const float* centre = nullptr;
};

/// For each column, the sum of `a` and the sum of `a * b`. No size is 0.
struct ColumnSums {
  int64_t rows = 0;
  int64_t columns = 0;
  Centred a;
  Centred b;
  /// One row of each kind of sum.
  double* sums = nullptr;
};

/// Only short runs are added in float. Uses the calling thread's intra-op threads, on whose number the bits don't
/// depend.
void sum_columns(const ColumnSums& task, Isa isa = best_isa());

using ColumnKernel = void (*)(const ColumnSums&);

/// Adds to the sums, on one thread.
TUTTI_FOR_EACH_ISA(ColumnKernel, kAddColumns)

}  // namespace tutti::kernels
