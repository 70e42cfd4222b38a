#include "devices/arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <set>
#include <span>
#include <thread>
#include <utility>
#include <vector>

namespace tutti {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

uintptr_t address(const void* block) { return reinterpret_cast<uintptr_t>(block); }

bool is_mapped(void* block) {
  return msync(static_cast<char*>(block) - address(block) % getpagesize(), 1, MS_ASYNC) == 0;
}

/// As likely to be in any one power of two as in another.
size_t random_size(std::mt19937& random, double most_bits) {
  return static_cast<size_t>(std::exp2(std::uniform_real_distribution(0.0, most_bits)(random)));
}

TEST(ArenaTest, ThreadsGetAlignedBlocksThatKeepTheirContents) {
  Arena arena;
  const auto churn = [&](unsigned seed) {
    std::mt19937 random(seed);
    std::vector<std::span<char>> slots(40);
    for (int round = 0; round < 3000; ++round) {
      const size_t slot = random() % slots.size();
      const auto mark = static_cast<char>(seed * slots.size() + slot);
      ASSERT_EQ(std::ranges::count(slots[slot], mark), slots[slot].size());
      Arena::release(slots[slot].data());
      const size_t bytes = random_size(random, 18) - 1;
      slots[slot] = {static_cast<char*>(arena.allocate(bytes)), bytes};
      ASSERT_EQ(address(slots[slot].data()) % 64, 0);
      std::ranges::fill(slots[slot], mark);
    }
    for (const std::span<char> block : slots) Arena::release(block.data());
  };
  std::thread other(churn, 1);
  churn(2);
  other.join();
  arena.reset_peak();
  EXPECT_EQ(arena.peak_bytes(), 0);
}

TEST(ArenaTest, ReleasesOnlyItsOwnBlocks) {
  Arena arena;
  void* const own = arena.allocate(8);
  std::vector<char> foreign(8 * kMiB);
  EXPECT_FALSE(Arena::release(foreign.data()));
  EXPECT_FALSE(Arena::release(nullptr));
  EXPECT_TRUE(Arena::release(own));
}

TEST(ArenaTest, TakesTheSmallestHoleAndJoinsNeighbours) {
  Arena arena;
  std::vector<void*> blocks;
  for (const size_t bytes : {1024, 1024, 1024, 64, 512, 64}) blocks.push_back(arena.allocate(bytes));
  for (const int i : {0, 2, 1, 4}) Arena::release(blocks[i]);
  EXPECT_EQ(arena.allocate(500), blocks[4]);
  EXPECT_EQ(arena.allocate(3072), blocks[0]);
  for (const int i : {0, 3, 4, 5}) Arena::release(blocks[i]);
}

TEST(ArenaTest, CountsThePeak) {
  Arena arena;
  void* const kept = arena.allocate(100);
  Arena::release(arena.allocate(kMiB));
  EXPECT_EQ(arena.peak_bytes(), kMiB + 100);
  arena.reset_peak();
  EXPECT_EQ(arena.peak_bytes(), 100);
  Arena::release(kept);
}

/// The same requests for the same seed, of up to 128 MiB. Each replaces the block in one of `slots`.
void run_step(Arena& arena, unsigned seed, std::vector<void*>& slots) {
  std::mt19937 random(seed);
  for (int op = 0; op < 200; ++op) {
    void*& slot = slots[random() % slots.size()];
    Arena::release(std::exchange(slot, arena.allocate(random_size(random, 27))));
  }
}

TEST(ArenaTest, ASteadyLoopSoonMapsNothing) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    Arena arena;
    std::set<int64_t> sizes;
    for (int step = 0; step < 100; ++step) {
      std::vector<void*> slots(30);
      run_step(arena, seed, slots);
      for (void* block : slots) Arena::release(block);
      if (step >= 10) sizes.insert(arena.mapped_bytes());
    }
    EXPECT_EQ(sizes.size(), 1) << "seed " << seed;
  }
}

TEST(ArenaTest, StaysBoundedWhenEveryStepDiffers) {
  Arena arena;
  std::vector<void*> slots(30);
  for (unsigned step = 0; step < 200; ++step) {
    run_step(arena, step, slots);
    ASSERT_LE(arena.mapped_bytes(), 2 * arena.peak_bytes()) << "step " << step;
  }
  for (void* block : slots) Arena::release(block);
}

TEST(ArenaTest, GrowingSizesAndKeptScalarsLeaveNoSegmentsBehind) {
  Arena arena;
  std::vector<void*> scalars;
  for (size_t bytes = 50 * kMiB; bytes < 300 * kMiB; bytes += 7 * kMiB) {
    void* const block = arena.allocate(bytes);
    scalars.push_back(arena.allocate(4));
    Arena::release(block);
    EXPECT_LE(arena.mapped_bytes(), bytes + 20 * kMiB);
  }
  for (void* scalar : scalars) Arena::release(scalar);
}

TEST(ArenaTest, LargeBlocksStartAtDifferentOffsetsInAPage) {
  Arena arena;
  std::map<uintptr_t, void*> by_offset;
  for (int i = 0; i < 8; ++i) {
    void* const block = arena.allocate(64 * kMiB);
    by_offset[address(block) % 4096] = block;
  }
  EXPECT_EQ(by_offset.size(), 8);
  for (const auto& [offset, block] : by_offset) Arena::release(block);
}

TEST(ArenaTest, BlocksOutliveTheirArenaAndAreThenUnmapped) {
  auto arena = std::make_unique<Arena>();
  void* const small = arena->allocate(8);
  void* const large = arena->allocate(100 * kMiB);
  void* const freed = arena->allocate(100 * kMiB);
  Arena::release(freed);
  EXPECT_TRUE(is_mapped(freed));
  arena.reset();
  EXPECT_FALSE(is_mapped(freed));
  for (void* block : {large, small}) {
    std::memset(block, 1, 8);
    EXPECT_TRUE(Arena::release(block));
    EXPECT_FALSE(is_mapped(block));
  }
}

TEST(ArenaTest, StaysUsableAfterAnImpossibleRequest) {
  Arena arena;
  EXPECT_THROW(arena.allocate(size_t{1} << 58), std::bad_alloc);
  EXPECT_THROW(arena.allocate(SIZE_MAX), std::bad_alloc);
  EXPECT_TRUE(Arena::release(arena.allocate(kMiB)));
  EXPECT_EQ(arena.peak_bytes(), kMiB);
}

TEST(ArenaTest, AChildForkedDuringAllocationCanRelease) {
  Arena arena;
  void* const block = arena.allocate(100);
  std::atomic<bool> stop = false;
  std::thread busy([&] {
    while (!stop) Arena::release(arena.allocate(100));
  });
  for (int round = 0; round < 20 && !HasFailure(); ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);  // turns a deadlock into a failure
      _exit(Arena::release(block) ? 0 : 1);
    }
    int status = -1;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  }
  stop = true;
  busy.join();
  Arena::release(block);
}

}  // namespace
}  // namespace tutti
