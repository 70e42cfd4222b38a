// Says when tutti's kernels pay, and divides each among threads.
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <vector>

#include "kernels/attention.h"
#include "kernels/columns.h"
#include "kernels/matmul.h"
#include "kernels/winograd.h"
#include "kernels/work_stealing.h"

namespace tutti::kernels {
namespace {

/// Threads take whole bands of rows, columns, tiles or channels, which are whole tiles of the inner loop.
constexpr int64_t kRowBand = 48;
constexpr int64_t kColumnBand = 64;
/// The flops of the smallest part that repays waking an idle worker, and of a part when no worker is idle yet.
constexpr double kLeastPartFlops = 1.5e7;
constexpr double kUsualPartFlops = 1.5e8;
/// Each part packs or transforms the other operand again, which so many rows or columns make negligible.
constexpr int64_t kLongPart = 512;

/// The dimension along which a task is divided.
struct Length {
  int64_t size;
  int64_t band;
  double flops;
  int64_t usual = kLongPart;
};

/// Divides a task among the work-stealing pool, and each part among its device's threads. `make_task` takes a range.
template <typename Task, typename MakeTask>
void parallelize(const Serial<Task>& kernel, const Length& length, MakeTask make_task) {
  const int64_t bands = at::divup(length.size, length.band);
  const auto bands_for = [&](double flops) {
    return static_cast<int64_t>(flops / length.flops * static_cast<double>(bands)) + 1;
  };
  const int64_t usual = std::max(bands_for(kUsualPartFlops), length.usual / length.band) * at::get_num_threads();
  WorkStealingPool::offer(bands, bands_for(kLeastPartFlops), usual, [&](int64_t begin, int64_t end) {
    const int64_t threads = std::min<int64_t>(at::get_num_threads(), end - begin);
    const auto start_of = [&](int64_t thread) {
      return std::min((begin + (end - begin) * thread / threads) * length.band, length.size);
    };
    const auto task_of = [&](int64_t thread) {
      return make_task(start_of(thread), start_of(thread + 1) - start_of(thread));
    };
    int64_t floats = 0;
    for (int64_t thread = 0; thread < threads; ++thread) floats = std::max(floats, kernel.scratch_for(task_of(thread)));
    // Taken on this thread, and so from its device's arena.
    const c10::DataPtr scratch = c10::GetCPUAllocator()->allocate(threads * floats * sizeof(float));
    at::parallel_for(0, threads, 1, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) kernel.run(task_of(i), static_cast<float*>(scratch.get()) + i * floats);
    });
  });
}

double flops_of(const Convolution& whole) {
  return 32 * static_cast<double>(whole.tiles) * static_cast<double>(whole.input.channels * whole.output.channels);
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

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

}  // namespace

bool rivals_blas() { return best_isa() == Isa::kAvx512 || (best_isa() == Isa::kAvx2 && is_amd()); }

bool prefers_own_matmul(const MatmulArgs& args) {
  // Fewer rows don't repay the transposing of `b`, and fewer columns leave most of a vector empty.
  const bool reads_b_well = args.b.column_stride == 1 || (args.b.row_stride == 1 && args.rows >= 8);
  // On Intel's processors the inner loops are level. What tutti saves is the pass that writes the bias, and some of the
  // time to transpose `b`.
  const bool gains = is_amd() || args.bias != nullptr || args.b.column_stride != 1;
  return rivals_blas() && gains && reads_b_well && args.columns >= 8 && args.rows * args.columns * args.depth >= 32768;
}

void matmul(const MatmulArgs& args, Isa isa) {
  const double flops = 2 * static_cast<double>(args.rows * args.columns) * static_cast<double>(args.depth);
  const bool by_rows = args.rows > args.columns;
  parallelize(TUTTI_OF_ISA(isa, kMatmul),
              by_rows ? Length{args.rows, kRowBand, flops} : Length{args.columns, kColumnBand, flops},
              [&](int64_t first, int64_t count) {
                MatmulArgs part = args;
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
  // The transforms cost in proportion to two of these sizes, and the matmuls to all three.
  return best_isa() != Isa::kBaseline && inputs >= 16 && outputs >= 16 && pixels >= 64;
}

void convolve(const Convolution& convolution, Isa isa) {
  const Convolution whole = with_all_tiles(convolution);
  const bool by_tiles = whole.tiles > whole.output.channels;
  parallelize(TUTTI_OF_ISA(isa, kConvolve),
              by_tiles ? Length{whole.tiles, kRowBand, flops_of(whole)}
                       : Length{whole.output.channels, kColumnBand, flops_of(whole)},
              [&](int64_t first, int64_t count) {
                if (!by_tiles) return some_outputs(whole, first, count);
                Convolution part = whole;
                part.first_tile = first;
                part.tiles = count;
                return part;
              });
}

void conv_weight_gradient(const Convolution& convolution, Isa isa) {
  const Convolution whole = with_all_tiles(convolution);
  parallelize(TUTTI_OF_ISA(isa, kConvWeightGradient), {whole.output.channels, kColumnBand / 4, flops_of(whole)},
              [&](int64_t first, int64_t count) { return some_outputs(whole, first, count); });
}

void sum_columns(const ColumnSums& task, Isa isa) {
  // The bands follow from the sizes alone, and each has sums of its own.
  constexpr int64_t kBandElements = int64_t{1} << 16;
  constexpr int64_t kLeastBandRows = 256;
  const int64_t band_rows = std::max(kBandElements / task.columns, kLeastBandRows);
  const int64_t bands = at::divup(task.rows, band_rows);
  const int64_t width = 2 * task.columns;
  std::vector<double> partial(bands * width);
  at::parallel_for(0, bands, 1, [&](int64_t first, int64_t last) {
    for (int64_t band = first; band < last; ++band) {
      ColumnSums part = task;
      part.rows = std::min(band_rows, task.rows - band * band_rows);
      part.a.data += band * band_rows * task.columns;
      part.b.data += band * band_rows * task.columns;
      part.sums = &partial[band * width];
      TUTTI_OF_ISA(isa, kAddColumns)(part);
    }
  });
  std::fill_n(task.sums, width, 0.0);
  for (int64_t band = 0; band < bands; ++band) {
    for (int64_t i = 0; i < width; ++i) task.sums[i] += partial[band * width + i];
  }
}

void attend(std::span<const Attention> heads, Isa isa) {
  const Attention& head = heads.front();
  const double flops =
      4 * static_cast<double>(std::ssize(heads) * head.features) * static_cast<double>(head.queries * head.keys);
  parallelize(TUTTI_OF_ISA(isa, kAttention), {std::ssize(heads), 1, flops, 1},
              [&](int64_t first, int64_t count) { return Heads{&heads[first], count}; });
}

}  // namespace tutti::kernels
