// Compiled once for each instruction set, and so under the limits that tile_ops.isa.cpp explains.
//
// A tile of 4x4 inputs, a filter and a tile of 2x2 results each become 16 numbers, the *planes*. In each plane the
// convolution is a matmul: tiles x inputs, times inputs x outputs. Vectors run along the channels.

#include "kernels/winograd.h"

#include "kernels/panel.h"

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

constexpr int kPlanes = 16;
constexpr int kTaps = 9;
/// So many tiles or channels are taken at a time, which keeps their planes in the second-level cache.
constexpr int64_t kTileBlock = 48;
constexpr int64_t kSummedTileBlock = 96;
constexpr int64_t kInputBlock = 128;
constexpr int64_t kOutputBlock = 72;

/// Sixteen matrices of one size.
struct Planes {
  Planes(float* memory, int64_t rows, int64_t row_length)
      : data(memory), row_stride(row_length), stride(padded(rows * row_length)) {}

  float* at(int plane, int64_t row, int64_t column) const { return data + plane * stride + row * row_stride + column; }
  int64_t floats() const { return kPlanes * stride; }

  float* data;
  int64_t row_stride;
  int64_t stride;
};

/// Walks over a convolution's tiles.
class Cursor {
 public:
  Cursor(const Convolution& convolution, int64_t tile)
      : rows_(steps_in(convolution.output.height, 2)), columns_(steps_in(convolution.output.width, 2)) {
    tile += convolution.first_tile;
    column_ = tile % columns_;
    row_ = tile / columns_ % rows_;
    image_ = tile / columns_ / rows_;
  }

  void advance() {
    if (++column_ < columns_) return;
    column_ = 0;
    if (++row_ < rows_) return;
    row_ = 0;
    ++image_;
  }

  /// The pixel so far from the tile's first, or `outside`.
  float* pixel(const Images& images, int64_t down, int64_t across, float* outside) const {
    const int64_t y = 2 * row_ + down;
    const int64_t x = 2 * column_ + across;
    if (y < 0 || y >= images.height || x < 0 || x >= images.width) return outside;
    return images.data + image_ * images.image_stride + y * images.row_stride + x * images.pixel_stride;
  }

 private:
  int64_t rows_;
  int64_t columns_;
  int64_t image_;
  int64_t row_;
  int64_t column_;
};

/// Applies `line`, which makes `kTo` vectors of `kFrom`, down the columns of a square and then along its rows.
template <int kFrom, int kTo, typename Load, typename Line, typename Store>
[[gnu::always_inline]] inline void transform(Load load, Line line, Store store) {
  Vec columns[kFrom][kTo];
#pragma GCC unroll 4
  for (int j = 0; j < kFrom; ++j) {
    Vec column[kFrom];
#pragma GCC unroll 4
    for (int i = 0; i < kFrom; ++i) column[i] = load(i * kFrom + j);
    line(column, columns[j]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kTo; ++i) {
    Vec row[kFrom];
    Vec result[kTo];
    for (int j = 0; j < kFrom; ++j) row[j] = columns[j][i];
    line(row, result);
#pragma GCC unroll 4
    for (int j = 0; j < kTo; ++j) store(i * kTo + j, result[j]);
  }
}

// The three transforms, and the transposes of the last two, which carry gradients.
constexpr auto kFromInput = [](const Vec* in, Vec* out) {
  out[0] = in[0] - in[2];
  out[1] = in[1] + in[2];
  out[2] = in[2] - in[1];
  out[3] = in[1] - in[3];
};
constexpr auto kFromFilter = [](const Vec* in, Vec* out) {
  const Vec ends = in[0] + in[2];
  out[0] = in[0];
  out[1] = (ends + in[1]) * Vec(0.5F);
  out[2] = (ends - in[1]) * Vec(0.5F);
  out[3] = in[2];
};
constexpr auto kToOutput = [](const Vec* in, Vec* out) {
  out[0] = in[0] + in[1] + in[2];
  out[1] = in[1] - in[2] - in[3];
};
constexpr auto kToFilter = [](const Vec* in, Vec* out) {
  const Vec middle = (in[1] + in[2]) * Vec(0.5F);
  out[0] = in[0] + middle;
  out[1] = (in[1] - in[2]) * Vec(0.5F);
  out[2] = middle + in[3];
};
constexpr auto kFromOutput = [](const Vec* in, Vec* out) {
  out[0] = in[0];
  out[1] = in[0] + in[1];
  out[2] = in[0] - in[1];
  out[3] = in[1].neg();
};

/// Gives each of `count` tiles a row of the planes. `zeros` is as long as a pixel.
template <int kSide, typename Line>
[[gnu::noinline, gnu::flatten]] void transform_tiles(const Images& images, Cursor cursor, int64_t count, int64_t top,
                                                     int64_t left, float* zeros, Line line, const Planes planes) {
  const int64_t channels = images.channels;
  for (int64_t tile = 0; tile < count; ++tile, cursor.advance()) {
    const float* pixels[kSide * kSide];
    for (int i = 0; i < kSide * kSide; ++i) pixels[i] = cursor.pixel(images, i / kSide - top, i % kSide - left, zeros);
    const auto transform_lanes = [&](int64_t first, int64_t lanes) {
      transform<kSide, 4>([&](int i) { return load_up_to(pixels[i] + first, lanes); }, line,
                          [&](int plane, const Vec& value) { value.store(planes.at(plane, tile, first)); });
    };
    int64_t first = 0;
    for (; first + kLanes <= channels; first += kLanes) transform_lanes(first, kLanes);
    if (first < channels) transform_lanes(first, channels - first);
  }
}

/// `to[j][i] = from[i][j]`, in ATen's square blocks where they fit, which AVX-512 can also cut short.
template <int kRows, int kColumns>
void transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  constexpr int kFastRows = kRows < kLanes ? kRows : kLanes;
  constexpr int kFastColumns = kColumns < kLanes ? kColumns : kLanes;
  at::vec::transpose_mxn<float, kFastRows, kFastColumns>(from, from_stride, to, to_stride);
  for (int i = 0; i < kRows; ++i) {
    for (int j = i < kFastRows ? kFastColumns : 0; j < kColumns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
  }
}

/// Gives each of `inputs` channels a row of the planes, with a column for each of `outputs`. Says whether any tap is
/// zero.
[[gnu::noinline, gnu::flatten]] bool transform_filters(const Filters filters, int64_t inputs, int64_t outputs,
                                                       const Planes planes) {
  Vec smallest(1);
  const auto transform_lanes = [&](int64_t input, int64_t first) {
    const float* const from = filters.data + input * filters.input_stride + first * filters.output_stride;
    alignas(64) float taps[kTaps * kLanes];
    if (first + kLanes <= outputs) {
      transpose<kLanes, kTaps>(from, filters.output_stride, taps, kLanes);
    } else {
      pack({from, 1, filters.output_stride}, kTaps, outputs - first, taps, kLanes);
    }
    Vec own = Vec::loadu(taps).abs();
#pragma GCC unroll 8
    for (int tap = 1; tap < kTaps; ++tap) own = at::vec::clamp_max(own, Vec::loadu(taps + tap * kLanes).abs());
    smallest = at::vec::clamp_max(smallest, first + kLanes <= outputs ? own : Vec::set(Vec(1), own, outputs - first));
    transform<3, 4>([&](int tap) { return Vec::loadu(taps + (filters.flipped ? kTaps - 1 - tap : tap) * kLanes); },
                    kFromFilter, [&](int plane, const Vec& value) { value.store(planes.at(plane, input, first)); });
  };
  // In the order of the filters' memory.
  const int64_t run = filters.input_stride < filters.output_stride ? kLanes : outputs;
  for (int64_t begin = 0; begin < outputs; begin += run) {
    for (int64_t input = 0; input < inputs; ++input) {
      for (int64_t first = begin; first < begin + run; first += kLanes) transform_lanes(input, first);
    }
  }
  return smallest.zero_mask() != 0;
}

[[gnu::noinline, gnu::flatten]] void write_output(const Convolution& convolution, Cursor cursor, int64_t count,
                                                  int64_t first, int64_t columns, const Planes planes) {
  for (int64_t tile = 0; tile < count; ++tile, cursor.advance()) {
    float* pixels[4];
    for (int i = 0; i < 4; ++i) pixels[i] = cursor.pixel(convolution.output, i / 2, i % 2, nullptr);
    for (int64_t j = 0; j < columns; j += kLanes) {
      const Vec bias = convolution.bias == nullptr ? Vec(0) : load_up_to(convolution.bias + first + j, columns - j);
      transform<4, 2>([&](int plane) { return Vec::loadu(planes.at(plane, tile, j)); }, kToOutput,
                      [&](int i, const Vec& value) {
                        if (pixels[i] != nullptr) store_up_to(value + bias, pixels[i] + first + j, columns - j);
                      });
    }
  }
}

/// `to` is the first tap of `rows` x `columns` filters.
[[gnu::noinline, gnu::flatten]] void write_filters(const Planes planes, int64_t rows, int64_t columns, float* to,
                                                   int64_t row_stride, bool accumulates) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      alignas(64) float taps[kTaps * kLanes];
      alignas(64) float filters[kLanes * kTaps];
      transform<4, 3>([&](int plane) { return Vec::loadu(planes.at(plane, row, j)); }, kToFilter,
                      [&](int tap, const Vec& value) { value.store(taps + tap * kLanes); });
      float* const out = to + row * row_stride + j * kTaps;
      const int64_t count = least(kLanes, columns - j) * kTaps;
      const bool is_direct = !accumulates && count == kLanes * kTaps;
      transpose<kTaps, kLanes>(taps, kLanes, is_direct ? out : filters, kTaps);
      for (int64_t i = 0; i < count && !is_direct; i += kLanes) {
        const Vec before = accumulates ? load_up_to(out + i, count - i) : Vec(0);
        store_up_to(before + Vec::loadu(filters + i), out + i, count - i);
      }
    }
  }
}

/// Hands out working memory, or only counts it if it has none.
class Scratch {
 public:
  explicit Scratch(float* memory) : memory_(memory) {}

  Planes planes(int64_t rows, int64_t row_length, int64_t copies = 1) {
    const Planes planes(memory_ == nullptr ? nullptr : memory_ + used_, rows, row_length);
    used_ += copies * planes.floats();
    return planes;
  }

  float* zeros(int64_t count) {
    float* const zeros = memory_ == nullptr ? nullptr : memory_ + used_;
    if (zeros != nullptr) __builtin_memset(zeros, 0, count * sizeof(float));
    used_ += padded(count);
    return zeros;
  }

  int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

/// Keeps the planes of all the filters or of all the tiles, whichever are fewer, and makes the others block by block.
struct Convolver {
  const Convolution& task;
  Scratch scratch;
  int64_t inputs = task.input.channels;
  int64_t outputs = task.output.channels;
  bool keeps_filters = task.tiles > outputs;
  int64_t tile_step = keeps_filters ? even_step(task.tiles, kTileBlock, kTileRows) : task.tiles;
  int64_t input_step = even_step(inputs, kInputBlock, kLanes);
  float* zeros = scratch.zeros(inputs);
  Planes tiles = scratch.planes(tile_step, padded(inputs));
  Planes sums = scratch.planes(tile_step, kPanelColumns);
  Planes filters = scratch.planes(input_step, kPanelColumns,
                                  keeps_filters ? steps_in(inputs, input_step) * steps_in(outputs, kPanelColumns) : 1);

  void run() const {
    for (int64_t tile = 0; tile < task.tiles; tile += tile_step) {
      const int64_t count = least(tile_step, task.tiles - tile);
      const Cursor cursor(task, tile);
      transform_tiles<4>(task.input, cursor, count, task.top, task.left, zeros, kFromInput, tiles);
      Planes block = filters;
      for (int64_t output = 0; output < outputs; output += kPanelColumns) {
        const int64_t columns = least(kPanelColumns, outputs - output);
        for (int64_t input = 0; input < inputs; input += input_step) {
          const int64_t depth = least(input_step, inputs - input);
          Filters own = task.filters;
          own.data += input * own.input_stride + output * own.output_stride;
          if (tile == 0 && transform_filters(own, depth, columns, block) && task.has_zero_tap != nullptr)
            return __atomic_store_n(task.has_zero_tap, true, __ATOMIC_RELAXED);
          matmul({count, columns, depth, {tiles.at(0, 0, input), tiles.row_stride, 1}}, block, input > 0);
          if (keeps_filters) block.data += block.floats();
        }
        write_output(task, cursor, count, output, columns, sums);
      }
    }
  }

  void matmul(Panel panel, const Planes& block, bool accumulates) const {
    panel.out_stride = panel.start_stride = kPanelColumns;
    for (int plane = 0; plane < kPlanes; ++plane, panel.a.data += tiles.stride) {
      panel.b = block.at(plane, 0, 0);
      panel.out = sums.at(plane, 0, 0);
      panel.start = accumulates ? panel.out : nullptr;
      if (keeps_filters) panel.upcoming = {block.at(plane + 1, 0, 0), 1, block.stride};
      matmul_panel(panel);
    }
  }
};

/// In each plane the filters' gradient is outputs x tiles, times tiles x inputs.
struct WeightGradient {
  const Convolution& task;
  Scratch scratch;
  int64_t inputs = task.input.channels;
  int64_t outputs = task.output.channels;
  int64_t tile_step = even_step(task.tiles, kSummedTileBlock, 1);
  float* zeros = scratch.zeros(inputs > outputs ? inputs : outputs);
  Planes tiles = scratch.planes(tile_step, padded(inputs));
  Planes gradients = scratch.planes(tile_step, padded(outputs));
  int64_t output_step = even_step(outputs, kOutputBlock, kTileRows);
  Planes sums = scratch.planes(output_step, kPanelColumns);

  void run() const {
    for (int64_t tile = 0; tile < task.tiles; tile += tile_step) {
      const int64_t count = least(tile_step, task.tiles - tile);
      const Cursor cursor(task, tile);
      transform_tiles<4>(task.input, cursor, count, task.top, task.left, zeros, kFromInput, tiles);
      transform_tiles<2>(task.output, cursor, count, 0, 0, zeros, kFromOutput, gradients);
      for (int64_t output = 0; output < outputs; output += output_step) {
        for (int64_t input = 0; input < inputs; input += kPanelColumns) add_block(count, output, input, tile > 0);
      }
    }
  }

  void add_block(int64_t depth, int64_t output, int64_t input, bool accumulates) const {
    const int64_t rows = least(output_step, outputs - output);
    const int64_t columns = least(kPanelColumns, inputs - input);
    for (int plane = 0; plane < kPlanes; ++plane) {
      matmul_panel({.rows = rows,
                    .columns = columns,
                    .depth = depth,
                    .a = {gradients.at(plane, 0, output), 1, gradients.row_stride},
                    .b = tiles.at(plane, 0, input),
                    .b_stride = tiles.row_stride,
                    .out = sums.at(plane, 0, 0),
                    .out_stride = kPanelColumns,
                    .upcoming = {tiles.at((plane + 1) % kPlanes, 0, input), depth, columns, tiles.row_stride}});
    }
    const Filters& filters = task.filters;
    write_filters(sums, rows, columns, filters.data + output * filters.output_stride + input * kTaps,
                  filters.output_stride, accumulates);
  }
};

template <typename Worker>
consteval Serial<Convolution> serial() {
  return {[](const Convolution& task) { return Worker{task, Scratch(nullptr)}.scratch.used(); },
          [](const Convolution& task, float* scratch) { Worker{task, Scratch(scratch)}.run(); }};
}

}  // namespace

constinit const Serial<Convolution> kConvolve = serial<Convolver>();
constinit const Serial<Convolution> kConvWeightGradient = serial<WeightGradient>();

}  // namespace tutti::kernels::CPU_CAPABILITY
