#include "kernels/elementwise.h"

#include <ATen/Parallel.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "kernels/program.h"
#include "kernels/tile_ops.h"
#include "kernels/work_stealing.h"

namespace tutti::kernels {
namespace {

constexpr int64_t kLineBytes = 64;
/// Registers take at most half of a 32 KiB L1 cache. The streams need the rest.
constexpr int64_t kRegisterFileBytes = int64_t{16} << 10;
/// Long enough to pay for a call for each step, and short enough to interleave arithmetic with memory traffic.
constexpr int64_t kTileBytes = 1024;
/// Starting a gather takes several divisions.
constexpr int64_t kGatherTileBytes = 4096;
constexpr int64_t kPrefetchBytes = 2048;
/// Arrays shorter than this are likely to be in the cache already.
constexpr int64_t kLeastPrefetchedBytes = int64_t{64} << 10;
/// Elements times steps that pay for waking a thread, as in ATen.
constexpr int64_t kGrain = 32768;
/// So many of those pay for handing a part to another device, and for cutting one off in case a device falls idle.
constexpr int64_t kLeastPartGrains = 32;
constexpr int64_t kUsualPartGrains = 256;

/// Runs a program over a range of elements, on one thread.
template <typename T>
class TileRunner {
 public:
  TileRunner(const Program& program, const TileOps& ops, int64_t elements)
      : program_(program), ops_(ops), tile_(tile_size(program, elements)) {
    register_file_.resize_for_overwrite(program.registers * tile_ + kLine);
    const auto misalignment = reinterpret_cast<uintptr_t>(register_file_.data()) % kLineBytes / sizeof(T);
    registers_ = register_file_.data() + (kLine - misalignment);

    for (const Place& place : program.places) {
      if (place.kind == Place::Kind::kStream) streams_.push_back(static_cast<int>(tiles_.size()));
      tiles_.push_back(place.kind == Place::Kind::kRegister ? buffer_of(place) : static_cast<T*>(place.data));
    }
    if (program.steps.size() > 1 && elements * kSize >= kLeastPrefetchedBytes) choose_prefetches();
  }

  void run(int64_t begin, int64_t end) {
    for (int64_t start = begin; start < end; start += tile_) {
      for (const int value : streams_) tiles_[value] = static_cast<T*>(program_.places[value].data) + start;
      const bool has_patterns = start > begin && tile_ % program_.period == 0;
      run_tile(has_patterns ? program_.pattern_steps : 0, start, std::min(tile_, end - start),
               start + kPrefetchBytes / kSize + tile_ <= end);
    }
  }

 private:
  static constexpr int64_t kSize = sizeof(T);
  static constexpr int64_t kLine = kLineBytes / kSize;

  static int64_t tile_size(const Program& program, int64_t elements) {
    if (program.steps.size() == 1 && program.registers == 0) return elements;
    const int64_t bytes = std::min(program.walks.empty() ? kTileBytes : kGatherTileBytes,
                                   kRegisterFileBytes / std::max(program.registers, 1));
    const int64_t most = std::max<int64_t>(bytes / kLineBytes, 1) * kLine;
    const int64_t unit = std::lcm(program.period, kLine);
    return unit <= most ? most / unit * unit : most;
  }

  T* buffer_of(const Place& place) const { return registers_ + place.index * tile_; }

  /// A step touches few of the streams, and most steps none, so left to the hardware, memory would idle during
  /// arithmetic. Instead each step first asks for its part of the lines of a later tile.
  void choose_prefetches() {
    c10::SmallVector<const T*, kUsualValues> arrays;
    for (const int value : streams_) {
      if (std::ranges::find(arrays, tiles_[value]) == arrays.end()) arrays.push_back(tiles_[value]);
    }
    for (int64_t line = 0; line < tile_; line += kLine) {
      for (const T* array : arrays) prefetches_.push_back(array + kPrefetchBytes / kSize + line);
    }
    prefetches_per_step_ = at::divup(std::ssize(prefetches_), std::ssize(program_.steps) - program_.pattern_steps);
  }

  void run_tile(int first_step, int64_t start, int64_t count, bool prefetch) {
    const T* const* line = prefetch ? prefetches_.begin() : prefetches_.end();
    for (const Step& step : std::span(program_.steps.data(), program_.steps.size()).subspan(first_step)) {
      const T* const* const last = line + std::min(prefetches_per_step_, prefetches_.end() - line);
      for (; line != last; ++line) __builtin_prefetch(*line + start);

      const auto [a, b, c] = step.operands;
      if (step.op != nullptr) {
        step.op(tiles_[step.result], tiles_[a], tiles_[b], tiles_[c], count);
      } else {
        T* const buffer = buffer_of(program_.places[step.result]);
        // Only terms are written to, so an input's tile stays constant.
        tiles_[step.result] = const_cast<T*>(program_.walks[a].gather(ops_, start, count, buffer));
      }
    }
  }

  const Program& program_;
  const TileOps& ops_;
  const int64_t tile_;
  c10::SmallVector<T, kRegisterFileBytes / kSize + kLine> register_file_;
  T* registers_ = nullptr;
  /// By value, where its present tile is.
  c10::SmallVector<T*, kUsualValues> tiles_;
  /// The values whose tiles move along an array.
  c10::SmallVector<int, kUsualValues> streams_;
  /// The lines to ask for during the tile at element 0.
  c10::SmallVector<const T*, 512> prefetches_;
  std::ptrdiff_t prefetches_per_step_ = 0;
};

template <typename T>
void run_program(const Program& program, const TileOps& ops, int64_t elements) {
  const auto run_range = [&](int64_t begin, int64_t end) { TileRunner<T>(program, ops, end - begin).run(begin, end); };
  const int64_t steps = std::ssize(program.steps);
  if (elements * steps <= kGrain) return run_range(0, elements);

  // Threads take whole cache lines, so that they share none and their vectors stay aligned.
  constexpr int64_t kLine = kLineBytes / sizeof(T);
  const int64_t grain = at::divup(kGrain, steps * kLine);
  WorkStealingPool::offer(at::divup(elements, kLine), kLeastPartGrains * grain, kUsualPartGrains * grain,
                          [&](int64_t begin, int64_t end) {
                            at::parallel_for(begin, end, grain, [&](int64_t first, int64_t last) {
                              run_range(first * kLine, std::min(last * kLine, elements));
                            });
                          });
}

}  // namespace

void run_elementwise(const Formula& formula, const Loop& loop, Isa isa) {
  TORCH_INTERNAL_ASSERT(std::ssize(loop.inputs) == formula.inputs && loop.outputs.size() == formula.outputs.size());
  int64_t elements = 1;
  for (const int64_t size : loop.shape) elements *= size;
  if (elements == 0 || loop.outputs.empty()) return;

  const TileOps& ops = tile_ops(isa, loop.is_double);
  const Program program(formula, loop, ops);
  if (loop.is_double) {
    run_program<double>(program, ops, elements);
  } else {
    run_program<float>(program, ops, elements);
  }
}

}  // namespace tutti::kernels
