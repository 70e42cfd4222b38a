// Best fit with coalescing. A segment is a row of blocks, each with a header at its start:
//
//   small   | header | data ...                     |   a multiple of 64 bytes
//   large   | header | stagger | data ...           |   a multiple of 4 KiB; the data starts within the first page
//
// The two kinds have separate segments, so that a scalar that is kept for long pins 2 MiB and not a large segment.
#include "devices/arena.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <set>
#include <utility>

#include "devices/arena_segments.h"
#include "devices/fork_safe_mutex.h"

namespace tutti {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kPage = 4096;
constexpr size_t kLargeBytes = size_t{64} << 10;
constexpr size_t kLeastLargeSegment = size_t{64} << 20;  // its pages cost nothing until they are touched
constexpr size_t kMostBytes = size_t{1} << 60;           // keeps the sums below from overflowing

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

struct alignas(kLine) Block {
  /// With this header.
  size_t size = 0;
  /// Its neighbours in the segment.
  Block* before = nullptr;
  Block* after = nullptr;
  size_t requested = 0;
  bool is_free = false;

  std::byte* start() { return reinterpret_cast<std::byte*>(this); }
  bool is_whole_segment() const { return before == nullptr && after == nullptr; }

  /// Keeps the first `kept` bytes and returns a new block of the rest.
  Block* split(size_t kept) {
    auto* const rest = new (start() + kept) Block{.size = size - kept, .before = this, .after = after};
    if (after != nullptr) after->before = rest;
    after = rest;
    size = kept;
    return rest;
  }

  void absorb_next() {
    size += after->size;
    after = after->after;
    if (after != nullptr) after->before = this;
  }
};

/// The free blocks of one kind. Ties in size go by address, so a loop that repeats its requests gets the same blocks.
class FreeBlocks {
 public:
  /// The smallest free block of at least `size`, or null.
  Block* take(size_t size) {
    const auto found = by_size_.lower_bound({size, nullptr});
    if (found == by_size_.end()) return nullptr;
    spare_ = by_size_.extract(found);
    spare_.value().second->is_free = false;
    return spare_.value().second;
  }

  void add(Block* block) {
    if (spare_) {
      spare_.value() = {block->size, block};
      by_size_.insert(std::exchange(spare_, {}));
    } else {
      by_size_.emplace(block->size, block);
    }
    block->is_free = true;
  }

  /// Takes the free neighbours of `block` and returns all of them as one.
  Block* coalesce(Block* block) {
    if (block->after != nullptr && block->after->is_free) {
      remove(block->after);
      block->absorb_next();
    }
    if (block->before != nullptr && block->before->is_free) {
      block = block->before;
      remove(block);
      block->absorb_next();
    }
    return block;
  }

  /// Unmaps the segments that are wholly free. Returns their size.
  size_t unmap_free_segments() {
    size_t bytes = 0;
    for (auto entry = by_size_.lower_bound({kSegmentUnit, nullptr}); entry != by_size_.end();) {
      const auto [size, block] = *entry;
      if (block->is_whole_segment()) {
        entry = by_size_.erase(entry);
        unmap_segment(block->start(), size);
        bytes += size;
      } else {
        ++entry;
      }
    }
    return bytes;
  }

 private:
  using Entries = std::set<std::pair<size_t, Block*>>;

  void remove(Block* block) { spare_ = by_size_.extract({block->size, block}); }

  Entries by_size_;
  /// The entry last removed. Nearly every removal is followed by an addition, which then needs no malloc.
  Entries::node_type spare_;
};

}  // namespace

struct Arena::State {
  /// The owner of segments, as `segment_owner` tells it.
  struct Pool {
    State* state;
    bool is_large;
    FreeBlocks free{};
  };

  ForkSafeMutex mutex;
  Pool small{this, false};
  Pool large{this, true};
  size_t used = 0;
  size_t peak = 0;
  size_t mapped = 0;
  size_t stagger = 0;
  /// Set when the arena dies before its blocks. The last of them clears it.
  std::shared_ptr<State> self;

  void unmap_free_segments() { mapped -= small.free.unmap_free_segments() + large.free.unmap_free_segments(); }

  /// A new segment, as one block of at least `size`.
  Block* grow(Pool& pool, size_t size) {
    // Large segments that are free now are too small for this request. Trading them for a larger one bounds memory
    // when sizes change, and cannot go on for ever when they don't.
    if (pool.is_large) unmap_free_segments();
    const size_t needed = round_up(size, kSegmentUnit);
    size_t bytes = pool.is_large ? std::max(needed, kLeastLargeSegment) : needed;
    std::byte* start = map_segment(bytes, pool.is_large, &pool);
    if (start == nullptr) {
      unmap_free_segments();
      bytes = needed;
      start = map_segment(bytes, pool.is_large, &pool);
    }
    if (start == nullptr) throw std::bad_alloc();
    mapped += bytes;
    return new (start) Block{.size = bytes};
  }

  /// Where in its first page a large block's data starts. Arrays at one offset compete for the same cache sets,
  /// and loads from one falsely wait for stores to another.
  size_t next_data_offset() {
    constexpr size_t kStride = 11;  // coprime to the number of offsets, and spreads any few in a row over the page
    stagger = (stagger + kStride) % (kPage / kLine - 1);
    return sizeof(Block) + stagger * kLine;
  }
};

Arena::Arena() : state_(std::make_shared<State>()) {}

Arena::~Arena() {
  const std::scoped_lock lock(state_->mutex);
  state_->unmap_free_segments();
  if (state_->mapped > 0) state_->self = state_;
}

void* Arena::allocate(size_t bytes) {
  if (bytes > kMostBytes) throw std::bad_alloc();
  State& state = *state_;
  State::Pool& pool = bytes < kLargeBytes ? state.small : state.large;
  const size_t size =
      pool.is_large ? kPage + round_up(bytes, kPage) : sizeof(Block) + round_up(std::max<size_t>(bytes, 1), kLine);

  const std::scoped_lock lock(state.mutex);
  Block* block = pool.free.take(size);
  if (block == nullptr) block = state.grow(pool, size);
  if (block->size > size) pool.free.add(block->split(size));
  block->requested = bytes;
  state.used += bytes;
  state.peak = std::max(state.peak, state.used);
  return block->start() + (pool.is_large ? state.next_data_offset() : sizeof(Block));
}

bool Arena::release(void* block) {
  auto* const pool = static_cast<State::Pool*>(segment_owner(block));
  if (pool == nullptr) return false;
  const size_t offset = pool->is_large ? reinterpret_cast<uintptr_t>(block) % kPage : sizeof(Block);
  auto* const header = reinterpret_cast<Block*>(static_cast<std::byte*>(block) - offset);

  State& state = *pool->state;
  std::shared_ptr<State> last_owner;  // outlives the lock, whose mutex it may destroy
  const std::scoped_lock lock(state.mutex);
  state.used -= header->requested;
  pool->free.add(pool->free.coalesce(header));
  if (state.self) {
    state.unmap_free_segments();
    if (state.mapped == 0) last_owner = std::move(state.self);
  }
  return true;
}

int64_t Arena::peak_bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return static_cast<int64_t>(state_->peak);
}

void Arena::reset_peak() {
  const std::scoped_lock lock(state_->mutex);
  state_->peak = state_->used;
}

int64_t Arena::mapped_bytes() const {
  const std::scoped_lock lock(state_->mutex);
  return static_cast<int64_t>(state_->mapped);
}

}  // namespace tutti
