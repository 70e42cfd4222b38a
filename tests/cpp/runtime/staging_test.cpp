#include "runtime/exec/staging.h"

#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

#include "runtime/descent.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

class StagingTest : public testing::Test {
 protected:
  std::shared_ptr<DistributedBuffer> upload(bool is_parameter = false) {
    return pool_.staging().copy(source_, type_of(source_), is_parameter);
  }

  void launch(int count) {
    for (int i = 0; i < count; ++i) pool_.staging().note_launch();
  }

  bool is_in_pinned_memory(DistributedBuffer& buffer) {
    const at::Tensor tensor = buffer.whole(wait_forever);
    EXPECT_TRUE(tensor.equal(source_));
    EXPECT_EQ(tensor.strides(), source_.strides());
    return tensor.storage().allocator() == pool_.hardware().device(0).pinned_allocator();
  }

 private:
  Pool pool_{config_of(DeviceKind::kSim, 1, Strategy::kSingle)};
  const at::Tensor source_ = at::arange(24, at::kFloat).view({4, 6}).t();
};

TEST_F(StagingTest, PinsBatchesAndNoModel) {
  EXPECT_FALSE(is_in_pinned_memory(*upload()));
  launch(1);
  EXPECT_TRUE(is_in_pinned_memory(*upload()));
  EXPECT_FALSE(is_in_pinned_memory(*upload(true)));
}

TEST_F(StagingTest, PinsOnlySoMuchAtOnce) {
  launch(1);
  std::vector<std::shared_ptr<DistributedBuffer>> data_set(1000);
  for (auto& sample : data_set) sample = upload();
  EXPECT_TRUE(is_in_pinned_memory(*data_set.front()));
  EXPECT_FALSE(is_in_pinned_memory(*data_set.back()));
  data_set.clear();
  EXPECT_TRUE(is_in_pinned_memory(*upload()));
}

TEST_F(StagingTest, WhatStaysOnTheHostGivesItsPinnedMemoryBack) {
  launch(1);
  const std::shared_ptr<DistributedBuffer> kept = upload();
  launch(2);
  upload();
  EXPECT_TRUE(is_in_pinned_memory(*kept));
  launch(100);
  upload();
  EXPECT_FALSE(is_in_pinned_memory(*kept));
}

}  // namespace
}  // namespace tutti
