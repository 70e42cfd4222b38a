// Runs a formula over strided arrays in one pass: tile by tile, so that only inputs and outputs touch memory.
#pragma once

#include <cstdint>
#include <span>

#include "ir/formula.h"
#include "kernels/isa.h"

namespace tutti::kernels {

/// An array over the loop's shape. Strides count elements, one for each dimension; 0 broadcasts.
struct Array {
  void* data = nullptr;
  const int64_t* strides = nullptr;
};

/// What a formula runs over. A scalar is an input whose strides are all 0.
///
/// Every output is dense, and all have the same strides (but for dimensions of size 1), in any order of dimensions.
/// An output may be the very same array as one or more inputs: they are read as they were before the call.
/// No other overlap is allowed.
struct Loop {
  bool is_double = false;  // else float, for all arrays alike
  std::span<const int64_t> shape;
  std::span<const Array> inputs;
  std::span<const Array> outputs;
};

/// Uses the calling thread's intra-op threads. The bits of a result depend on neither their number nor the strides,
/// except that, as in ATen, a power whose exponent is one scalar may be computed by products and square roots.
void run_elementwise(const Formula& formula, const Loop& loop, Isa isa = best_isa());

}  // namespace tutti::kernels
