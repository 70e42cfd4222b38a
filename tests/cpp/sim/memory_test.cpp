#include <c10/core/CPUAllocator.h>

#include "sim/fixture.h"

namespace tutti::sim {
namespace {

using Memory = Sim;

TEST_F(Memory, EachDeviceCountsExactBytesAgainstItsCapacity) {
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(kType);
  driver().set_capacity(63, 100);
  allocator.resetPeakStats(63);
  const Tensor x = filled(63, 1, 11);
  EXPECT_EQ(allocator.getMemoryInfo(63), (std::pair<size_t, size_t>(56, 100)));
  EXPECT_TRUE(throws<c10::OutOfMemoryError>("Tried to allocate 60 bytes. sim:63", [] { filled(63, 1, 15); }));
  EXPECT_TRUE(holds(filled(0, 1, 1000), 1));
  {
    const Tensor result = x.neg();
    EXPECT_EQ(allocated(63), 88);
    EXPECT_TRUE(throws<c10::OutOfMemoryError>("out of memory", [&] { x.neg(); }));
  }
  EXPECT_EQ(allocator.getDeviceStats(63).allocated_bytes[0].peak, 88);
  allocator.resetPeakStats(63);
  allocator.emptyCache();
  EXPECT_EQ(allocator.getDeviceStats(63).allocated_bytes[0].peak, 44);
  EXPECT_TRUE(holds(x, 1));
}

TEST_F(Memory, RefusesWhatTheHostCannotHoldAndDevicesThatItLacks) {
  EXPECT_TRUE(throws<c10::OutOfMemoryError>("out of memory", [] { filled(0, 1, int64_t{1} << 50); }));
  EXPECT_TRUE(throws("invalid device ordinal", [] { filled(kMaxDevices, 1); }));
}

/// Lends one buffer, which can still be read once it has been given back.
class Lender final : public c10::Allocator {
 public:
  Lender() { c10::SetCPUAllocator(this); }
  ~Lender() override { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }

  c10::DataPtr allocate(size_t /*bytes*/) override {
    ++loans;
    return {buffer.data(), c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  alignas(64) std::array<int32_t, 8> buffer{};
  int loans = 0;
};

TEST_F(Memory, FreshAndFreedMemoryIsPoison) {
  Lender lender;
  Tensor x = at::empty({8}, at::device(device(0)));
  EXPECT_TRUE(is_poison(x));
  x.zero_();
  EXPECT_EQ(lender.buffer[7], 0);
  x.reset();
  EXPECT_EQ(lender.buffer[7], -1);
}

TEST_F(Memory, AResultIsAdoptedWithoutACopy) {
  const Tensor x = filled(0, 1);
  Lender lender;
  const Tensor y = x.neg();
  EXPECT_EQ(y.const_data_ptr(), lender.buffer.data());
  EXPECT_EQ(lender.loans, 1);
}

TEST_F(Memory, ViewsShareMemoryAndLaunchNothing) {
  const Tensor x = filled(0, 0).view({4, 2});
  const int64_t kernels = tutti_sim_kernels();
  const std::vector<Tensor> views = {
      x.t(),         x[1],       x.reshape({8}),   x.unfold(0, 2, 2),         x.diagonal(),
      x.split(1)[3], x.detach(), x.view(at::kInt), x.as_strided({3}, {2}, 1), x.unsqueeze(0).expand({3, 4, 2})};
  EXPECT_EQ(tutti_sim_kernels(), kernels);
  for (const Tensor& view : views) EXPECT_TRUE(view.is_alias_of(x) && view.device() == x.device());
  x.t()[1].add_(3);
  EXPECT_TRUE(holds(x.select(1, 1), 3));
  EXPECT_TRUE(holds(x.select(1, 0), 0));
}

TEST_F(Memory, ResizingKeepsContentsAndAliases) {
  const Tensor x = filled(0, 5, 4);
  const Tensor alias = x.view({2, 2});
  x.resize_({6});
  EXPECT_EQ(allocated(0), 24);
  EXPECT_TRUE(holds(alias, 5));
  EXPECT_TRUE(is_poison(x.slice(0, 4)));

  const Tensor other = at::empty({0}, x.options()).set_(x.storage(), 1, {2}, {2});
  other.zero_();
  EXPECT_TRUE(holds(alias.select(1, 1), 0));
  other.set_();
  EXPECT_FALSE(other.is_alias_of(x));
  EXPECT_TRUE(other.set_(x).is_set_to(x));
}

TEST_F(Memory, AnInjectedFailureHitsTheNthAllocationOnce) {
  tutti_sim_inject(kOutOfMemory, 2);
  const Tensor x = filled(0, 1);
  EXPECT_EQ(tutti_sim_injection_pending(), 1);
  EXPECT_TRUE(throws<c10::OutOfMemoryError>("out of memory", [&] { x.neg(); }));
  EXPECT_EQ(tutti_sim_injection_pending(), 0);
  EXPECT_TRUE(holds(x.neg(), -1));
}

}  // namespace
}  // namespace tutti::sim
