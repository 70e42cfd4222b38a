// Float attention on tutti's own matmuls, a block of queries at a time.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/matmul.h"

namespace tutti::kernels {

/// Rows of adjacent floats.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;
};

/// One head. No size is 0.
struct Attention {
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t features = 0;
  float scale = 1;
  /// Query `i` sees only the keys up to the `i`th.
  bool is_causal = false;
  Rows query{};
  Rows key{};
  Rows value{};
  /// Added to the scores. It may be null.
  Rows bias{};
  /// The forward pass writes these two, and the backward pass reads them. A query that sees no key gets zeros.
  Rows out{};
  Rows logsumexp{};
  /// Null in the forward pass.
  Rows grad{};
  Rows grad_query{};
  Rows grad_key{};
  Rows grad_value{};
};

/// The heads have the same sizes, and are shared among the calling thread's intra-op threads.
void attend(std::span<const Attention> heads, Isa isa = best_isa());

/// Those of one thread.
struct Heads {
  const Attention* first = nullptr;
  int64_t count = 0;
};

TUTTI_FOR_EACH_ISA(Serial<Heads>, kAttention)

}  // namespace tutti::kernels
