// Float convolutions with 3x3 filters and a stride of 1, by Winograd's F(2x2, 3x3) as Lavin and Gray apply it: 16
// products for four results, where the definition has 36. Its transforms only add and halve, so it rounds about as
// little.
#pragma once

#include <cstdint>

#include "kernels/isa.h"

namespace tutti::kernels {

/// A batch of images whose channels are adjacent in memory.
struct Images {
  float* data = nullptr;
  int64_t count = 0;
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  int64_t image_stride = 0;
  int64_t row_stride = 0;
  int64_t pixel_stride = 0;
};

/// Nine adjacent taps for each pair of an output's and an input's channel.
struct Filters {
  float* data = nullptr;
  int64_t output_stride = 0;
  int64_t input_stride = 0;
  /// The taps are in reverse order, as a transposed convolution takes them.
  bool flipped = false;
};

/// The input has `top` rows of zeros above it, `left` columns before it, and as many at the other edges as the
/// output's size implies. No size is 0.
struct Convolution {
  Images input;
  Images output;
  Filters filters;
  int64_t top = 0;
  int64_t left = 0;
  /// One for each of the output's channels, or null.
  const float* bias = nullptr;
  /// Unless it is null, `convolve` sets it at the first tap that is zero, and gives up. The transform cancels such a
  /// tap's pixel only up to rounding, so what a mask hides would show in the results.
  bool* has_zero_tap = nullptr;
  /// The tiles of 2x2 results that one thread takes, counted row by row and image by image.
  int64_t first_tile = 0;
  int64_t tiles = 0;
};

/// Whether these kernels are faster than oneDNN's for these sizes on this machine.
bool worth_transforming(int64_t inputs, int64_t outputs, int64_t pixels);

/// These use the calling thread's intra-op threads, on whose number the bits of a result don't depend.
/// The first writes the output.
void convolve(const Convolution& convolution, Isa isa = best_isa());

/// Writes the gradient of the filters, given that of the output. They are not flipped, and their input stride is 9.
void conv_weight_gradient(const Convolution& convolution, Isa isa = best_isa());

TUTTI_FOR_EACH_ISA(Serial<Convolution>, kConvolve)
TUTTI_FOR_EACH_ISA(Serial<Convolution>, kConvWeightGradient)

}  // namespace tutti::kernels
