// Says when tutti's products, convolutions and attention pay, and shares each among the intra-op threads.
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>

#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/winograd.h"

namespace tutti::kernels {
namespace {

/// Threads take whole bands of rows, columns, tiles or channels, which are whole tiles of the inner loop.
constexpr int64_t kRowBand = 48;
constexpr int64_t kColumnBand = 64;

/// Gives each thread a range of `length`, of which `cut` makes a task. Working memory is taken on the calling thread,
/// and so from its device's arena.
template <typename Task, typename Cut>
void share(const Serial<Task>& kernel, int64_t length, int64_t band, Cut cut) {
  const int64_t bands = at::divup(length, band);
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), bands);
  const auto task_of = [&](int64_t thread) {
    const int64_t first = bands * thread / threads * band;
    return cut(first, std::min(bands * (thread + 1) / threads * band, length) - first);
  };
  int64_t floats = 0;
  for (int64_t thread = 0; thread < threads; ++thread) floats = std::max(floats, kernel.scratch_for(task_of(thread)));
  const c10::DataPtr scratch = c10::GetCPUAllocator()->allocate(threads * floats * sizeof(float));
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) kernel.run(task_of(i), static_cast<float*>(scratch.get()) + i * floats);
  });
}

Convolution with_all_tiles(Convolution convolution) {
  const Images& output = convolution.output;
  convolution.tiles = output.count * at::divup(output.height, 2) * at::divup(output.width, 2);
  return convolution;
}

Convolution some_outputs(Convolution part, int64_t first, int64_t count) {
  part.output.data += first;
  part.output.channels = count;
  part.filters.data += first * part.filters.output_stride;
  if (part.bias != nullptr) part.bias += first;
  return part;
}

}  // namespace

bool outruns_blas() {
#ifdef __x86_64__
  static const bool suits_processor = __builtin_cpu_is("amd") && best_isa() != Isa::kBaseline;
  return suits_processor;
#else
  return false;
#endif
}

bool worth_multiplying(const Product& product) {
  // Fewer rows don't repay the transposing of `b`, and fewer columns leave most of a vector empty.
  const bool reads_b_well = product.b.column_stride == 1 || (product.b.row_stride == 1 && product.rows >= 8);
  return outruns_blas() && reads_b_well && product.columns >= 8 &&
         product.rows * product.columns * product.depth >= 32768;
}

void multiply(const Product& product, Isa isa) {
  const bool by_rows = product.rows > product.columns;
  share(TUTTI_OF_ISA(isa, kProduct), by_rows ? product.rows : product.columns, by_rows ? kRowBand : kColumnBand,
        [&](int64_t first, int64_t count) {
          Product part = product;
          if (by_rows) {
            part.rows = count;
            part.a.data += first * part.a.row_stride;
            part.out += first * part.out_row_stride;
          } else {
            part.columns = count;
            part.b.data += first * part.b.column_stride;
            part.out += first;
            if (part.bias != nullptr) part.bias += first;
          }
          return part;
        });
}

bool worth_transforming(int64_t inputs, int64_t outputs, int64_t pixels) {
  // The transforms cost in proportion to two of these sizes, and the products to all three.
  return best_isa() != Isa::kBaseline && inputs >= 16 && outputs >= 16 && pixels >= 64;
}

void convolve(const Convolution& convolution, Isa isa) {
  const Convolution whole = with_all_tiles(convolution);
  const bool by_tiles = whole.tiles > whole.output.channels;
  share(TUTTI_OF_ISA(isa, kConvolve), by_tiles ? whole.tiles : whole.output.channels, by_tiles ? kRowBand : kColumnBand,
        [&](int64_t first, int64_t count) {
          if (!by_tiles) return some_outputs(whole, first, count);
          Convolution part = whole;
          part.first_tile = first;
          part.tiles = count;
          return part;
        });
}

void correlate(const Convolution& convolution, Isa isa) {
  const Convolution whole = with_all_tiles(convolution);
  share(TUTTI_OF_ISA(isa, kCorrelate), whole.output.channels, kColumnBand / 4,
        [&](int64_t first, int64_t count) { return some_outputs(whole, first, count); });
}

void attend(std::span<const Attention> heads, Isa isa) {
  share(TUTTI_OF_ISA(isa, kAttention), std::ssize(heads), 1,
        [&](int64_t first, int64_t count) { return Heads{&heads[first], count}; });
}

}  // namespace tutti::kernels
