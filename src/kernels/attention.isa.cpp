// Compiled once for each instruction set, and so under the limits that tile_ops.isa.cpp explains.

#include "kernels/attention.h"

#include "kernels/exponential.h"
#include "kernels/panel.h"

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

constexpr float kMinusInfinity = -__builtin_inff();

float* row_of(const Rows& rows, int64_t row) { return rows.data + row * rows.stride; }
Matrix matrix_of(const Rows& rows, int64_t first = 0) { return {row_of(rows, first), rows.stride, 1}; }
Matrix transposed(const Rows& rows) { return {rows.data, 1, rows.stride}; }

float sum_of(const Vec& vector) {
  float lanes[kLanes];
  vector.store(lanes);
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

/// It may pass over a NaN, which the sum then shows.
float greatest_of(const Vec& vector) {
  float lanes[kLanes];
  vector.store(lanes);
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t i = 0; i < half; ++i) lanes[i] = lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
  }
  return lanes[0];
}

/// Small blocks skip more of a causal mask, and large ones pack the keys less often.
int64_t block_rows(const Attention& head) { return even_step(head.queries, head.queries > 256 ? 128 : 64, kLanes); }

int64_t scores_floats(const Attention& head) { return block_rows(head) * padded(head.keys); }

/// Some queries, with the keys that any of them sees.
struct Block {
  const Attention& head;
  float* scratch;
  int64_t first;
  int64_t rows = least(block_rows(head), head.queries - first);
  int64_t keys = head.is_causal ? least(head.keys, first + rows) : head.keys;
  Rows weights{scratch, padded(head.keys)};
  Rows slopes{scratch + scores_floats(head), weights.stride};

  void matmul(int64_t height, int64_t width, int64_t depth, Matrix a, Matrix b, Rows out, bool adds = false) const {
    kMatmul.run({height, width, depth, a, b, nullptr, out.data, out.stride, adds}, scratch + 2 * scores_floats(head));
  }

  /// Scales and masks a row of dot products. Returns the greatest score.
  [[gnu::flatten]] float finish_scores(int64_t row) const {
    const int64_t seen = head.is_causal ? least(keys, first + row + 1) : keys;
    float* const scores = row_of(weights, row);
    Vec greatest(kMinusInfinity);
    for (int64_t j = 0; j < keys; j += kLanes) {
      Vec score(kMinusInfinity);
      if (j < seen) {
        const Vec bias = head.bias.data == nullptr ? Vec(0) : load_up_to(row_of(head.bias, first + row) + j, seen - j);
        const Vec scaled = at::vec::fmadd(load_up_to(scores + j, seen - j), Vec(head.scale), bias);
        score = j + kLanes <= seen ? scaled : Vec::set(score, scaled, seen - j);
      }
      score.store(scores + j);
      greatest = at::vec::clamp_min(score, greatest);
    }
    return greatest_of(greatest);
  }

  [[gnu::flatten]] void forward() const {
    matmul(rows, keys, head.features, matrix_of(head.query, first), transposed(head.key), weights);
    for (int64_t row = 0; row < rows; ++row) {
      const float greatest = finish_scores(row);
      const float offset = greatest == kMinusInfinity ? 0 : greatest;
      float* const scores = row_of(weights, row);
      Vec sums(0);
      for (int64_t j = 0; j < keys; j += kLanes) {
        const Vec weight = decay(Vec::loadu(scores + j) - Vec(offset));
        weight.store(scores + j);
        sums = sums + weight;
      }
      const float sum = sum_of(sums);
      const Vec inverse_sum(sum == 0 ? 0 : 1 / sum);
      for (int64_t j = 0; j < keys; j += kLanes) (Vec::loadu(scores + j) * inverse_sum).store(scores + j);
      *row_of(head.logsumexp, first + row) = sum == 0 ? 0 : offset + __builtin_logf(sum);
    }
    matmul(rows, head.features, keys, matrix_of(weights), matrix_of(head.value),
           {row_of(head.out, first), head.out.stride});
  }

  [[gnu::flatten]] void backward() const {
    matmul(rows, keys, head.features, matrix_of(head.query, first), transposed(head.key), weights);
    matmul(rows, keys, head.features, matrix_of(head.grad, first), transposed(head.value), slopes);
    for (int64_t row = 0; row < rows; ++row) {
      Vec products(0);
      for (int64_t j = 0; j < head.features; j += kLanes) {
        products = at::vec::fmadd(load_up_to(row_of(head.grad, first + row) + j, head.features - j),
                                  load_up_to(row_of(head.out, first + row) + j, head.features - j), products);
      }
      const Vec mean_slope(sum_of(products));
      const Vec offset(*row_of(head.logsumexp, first + row));
      finish_scores(row);
      for (int64_t j = 0; j < keys; j += kLanes) {
        const Vec weight = decay(Vec::loadu(row_of(weights, row) + j) - offset);
        weight.store(row_of(weights, row) + j);
        float* const slope = row_of(slopes, row) + j;
        (weight * (load_up_to(slope, keys - j) - mean_slope) * Vec(head.scale)).store(slope);
      }
    }
    matmul(keys, head.features, rows, transposed(weights), matrix_of(head.grad, first), head.grad_value, true);
    matmul(keys, head.features, rows, transposed(slopes), matrix_of(head.query, first), head.grad_key, true);
    matmul(rows, head.features, keys, matrix_of(slopes), matrix_of(head.key),
           {row_of(head.grad_query, first), head.grad_query.stride});
  }
};

int64_t scratch_for(const Heads& heads) {
  const Attention& head = *heads.first;
  return 2 * scores_floats(head) +
         matmul_scratch_up_to(head.keys + block_rows(head), head.keys + head.features + block_rows(head));
}

void attend_head(const Attention& head, float* scratch) {
  const bool is_backward = head.grad.data != nullptr;
  for (int64_t key = 0; key < head.keys && is_backward; ++key) {
    __builtin_memset(row_of(head.grad_key, key), 0, head.features * sizeof(float));
    __builtin_memset(row_of(head.grad_value, key), 0, head.features * sizeof(float));
  }
  for (int64_t first = 0; first < head.queries; first += block_rows(head)) {
    const Block block{head, scratch, first};
    is_backward ? block.backward() : block.forward();
  }
}

void attend_serially(const Heads& heads, float* scratch) {
  for (int64_t i = 0; i < heads.count; ++i) attend_head(heads.first[i], scratch);
}

}  // namespace

constinit const Serial<Heads> kAttention{scratch_for, attend_serially};

}  // namespace tutti::kernels::CPU_CAPABILITY
