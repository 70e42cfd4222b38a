#include <ATen/ops/conv2d.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <c10/core/CPUAllocator.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "devices/arena.h"
#include "tutti/error.h"

namespace tutti {
namespace {

int64_t used_bytes(Arena& arena) {
  arena.reset_peak();
  return arena.peak_bytes();
}

TEST(ArenaScopeTest, TheInnermostScopeServesItsThread) {
  Arena outer;
  Arena inner;
  std::vector<at::Tensor> tensors;
  {
    const ArenaScope outer_scope(outer);
    {
      const ArenaScope inner_scope(inner);
      tensors.push_back(at::empty({10}));
    }
    tensors.push_back(at::empty({100}));
    std::thread([&] { tensors.push_back(at::empty({1000})); }).join();
  }
  tensors.push_back(at::empty({10000}));
  EXPECT_EQ(used_bytes(inner), 40);
  EXPECT_EQ(used_bytes(outer), 400);
  std::thread([&] { tensors.clear(); }).join();
  EXPECT_EQ(used_bytes(inner) + used_bytes(outer), 0);
}

TEST(ArenaScopeTest, ATensorCanBeResizedOutsideItsScope) {
  Arena arena;
  at::Tensor tensor;
  {
    const ArenaScope scope(arena);
    tensor = at::ones({4});
  }
  tensor.resize_({1000});
  EXPECT_TRUE(tensor.slice(0, 0, 4).equal(at::ones({4})));
  EXPECT_EQ(used_bytes(arena), 0);
}

TEST(ArenaScopeTest, RawPointersOfBothKindsCanBeFreed) {
  void* const foreign = c10::GetDefaultCPUAllocator()->raw_allocate(100);
  Arena arena;
  const ArenaScope scope(arena);
  void* const own = c10::GetCPUAllocator()->raw_allocate(200);
  c10::GetCPUAllocator()->raw_deallocate(foreign);
  EXPECT_EQ(used_bytes(arena), 200);
  c10::GetCPUAllocator()->raw_deallocate(own);
  EXPECT_EQ(used_bytes(arena), 0);
}

TEST(ArenaScopeTest, AConvolutionReturnsItsWorkspace) {
  const at::Tensor input = at::rand({8, 16, 32, 32});
  const at::Tensor weight = at::rand({16, 16, 3, 3});
  const at::Tensor expected = at::conv2d(input, weight);
  Arena arena;
  const ArenaScope scope(arena);
  const at::Tensor actual = at::conv2d(input, weight);
  EXPECT_EQ(used_bytes(arena), actual.nbytes());
  EXPECT_TRUE(actual.equal(expected));
}

TEST(ArenaScopeTest, RunningOutOfMemoryNamesTheSize) {
  Arena arena;
  const ArenaScope scope(arena);
  EXPECT_THAT([] { at::empty({int64_t{1} << 56}); },
              testing::ThrowsMessage<OutOfMemoryError>(testing::HasSubstr("268435456.00 GiB")));
}

[[noreturn]] void exit_with_a_static_tensor() {
  static at::Tensor tensor;  // made first, so destroyed after the arena and whatever that makes
  static Arena arena;
  const ArenaScope scope(arena);
  tensor = at::empty({1 << 20});
  std::exit(0);
}

TEST(ArenaScopeTest, TensorsMayDieDuringStaticDestruction) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_a_static_tensor(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tutti
