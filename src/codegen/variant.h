// How a loop that is bound to real tensors is laid over a GPU's threads.
//
// A block is `threads` x `lanes`. Its threads walk along a row, a vector at a time, and each lane has a row of its own.
// A row is divided among `tiles` blocks, and the rows among `chunks`.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ir/loop.h"

namespace tutti::codegen {

/// What a kernel's text depends on, besides the loop's terms. Sizes, strides and numbers are arguments.
struct Variant {
  enum class Walk : uint8_t {
    /// A thread loads its part of a row once, and keeps it in registers.
    kResident,
    /// A block goes over a long row once for each reduction that depends on the last.
    kStreamed,
    /// Several blocks reduce one row, and the finishing kernel combines their results.
    kSplit,
  };
  /// `kUnit` is for the last dimension only, and means that whole vectors are aligned.
  enum class Stride : uint8_t { kZero, kUnit, kAny };

  Walk walk = Walk::kResident;
  /// Elements in a vector, and vectors that a thread keeps.
  int vector = 1;
  int unroll = 1;
  int outer = 1;
  /// Positions need 64 bits.
  bool wide = false;
  /// A launch has more than one loop.
  bool is_table = false;
  /// For each *place*, which is a term or, after those, a store. Empty for a term that has no position.
  std::vector<std::vector<Stride>> strides{};

  bool operator==(const Variant&) const = default;
};

struct Grid {
  uint32_t threads = 1;
  uint32_t lanes = 1;
  int64_t tiles = 1;
  int64_t chunks = 1;
};

/// Where the tensors that loads and stores count begin.
struct Addresses {
  std::span<const uintptr_t> inputs;
  std::span<const uintptr_t> outputs;
};

/// The finishing kernel's block takes this many results, and each has this many lanes.
constexpr uint32_t kFinishingThreads = 16;
constexpr uint32_t kFinishingLanes = 32;

/// Merges the dimensions that every access walks as one. There is then at least one outer and one inner dimension.
Loop coalesced(Loop loop);

/// Marks a coalesced loop's reductions anew, after its dimensions have changed.
void mark_reductions(Loop& loop, const std::vector<bool>& of_columns);

const Access& access_at(const Loop& loop, size_t place);
DType dtype_at(const Loop& loop, size_t place);

/// The rest are for coalesced loops.
Variant variant_of(const Loop& loop, const Addresses& addresses, int widest_vector = 8);

/// It depends on sizes alone, never on the GPU, so sums have the same order on every one.
Grid grid_of(const Loop& loop, const Variant& variant);

/// Whether the term is a reduction whose result no one block has.
bool is_deferred(const Loop& loop, const Variant& variant, const TypedTerm& term);
bool has_deferred(const Loop& loop, const Variant& variant);

}  // namespace tutti::codegen
