#include "ir/sharding.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

namespace tutti {
namespace {

constexpr std::array kDevices{0, 1, 2, 3};
constexpr std::array kEqual{1.0, 1.0, 1.0, 1.0};

std::string divided(int64_t size, std::span<const double> proportions = kEqual) {
  return shards_text(divide(0, size, kDevices, proportions), true);
}

TEST(Divide, LeavesNoShardEmptyAndFollowsTheProportions) {
  EXPECT_EQ(divided(2), " 0[0:1] 1[1:2]");
  EXPECT_EQ(divided(10), " 0[0:3] 1[3:6] 2[6:8] 3[8:10]");
  EXPECT_EQ(divided(12, std::array{3.0, 1.0, 1.0, 1.0}), " 0[0:6] 1[6:8] 2[8:10] 3[10:12]");
}

TEST(Divide, PrefersEqualShardsToRounderOnes) {
  EXPECT_EQ(divided(128256), " 0[0:32064] 1[32064:64128] 2[64128:96192] 3[96192:128256]");
  EXPECT_EQ(divided(4128), " 0[0:1032] 1[1032:2064] 2[2064:3096] 3[3096:4128]");
}

TEST(ShardDims, OfOneDimensionAreDisjointIfTheyAreDifferentFactors) {
  const ShardDim samples{0, 1, 8, 64};
  const ShardDim positions{0, 8, 64, 1};
  EXPECT_TRUE(are_disjoint(samples, positions));
  EXPECT_FALSE(are_disjoint(samples, ShardDim{0, 1, 512, 1}));
  EXPECT_EQ(within_shard(positions, samples, {0, 2, 4}), (ShardDim{0, 2, 64, 1}));
}

TEST(Sharding, OnTwoAxesHasAPartForEachDeviceRowByRow) {
  Sharding sharding = Sharding::along({.dim = 0, .size = 6}, {{0, 0, 4}, {2, 4, 6}});
  sharding.axes[kInner] = Sharding::along({.dim = 1, .size = 3}, {{0, 0, 2}, {1, 2, 3}}).axes[kOuter];
  EXPECT_EQ(to_text(sharding), "shard(0) on 0[0:4] 2[4:6] x shard(1) on 0[0:2] 1[2:3]");
  EXPECT_THAT(sharding.devices(), testing::ElementsAre(0, 1, 2, 3));
  const Type whole{DType::kFloat, {6, 3}};
  EXPECT_EQ(sharding.part_type(whole, 1).shape, (Shape{4, 1}));
  std::array<int64_t, 4> bytes{};
  sharding.count_bytes(whole, 1, bytes);
  EXPECT_THAT(bytes, testing::ElementsAre(32, 16, 16, 8));
}

TEST(Sharding, OfOneRowIsFlattenedAndComesBackOnItsMesh) {
  Sharding row = Sharding::whole(2);
  row.axes[kInner] = Sharding::along({.size = 4}, {{0, 0, 2}, {1, 2, 4}}).axes[kOuter];
  EXPECT_EQ(to_text(flattened(row)), "shard(0) on 2[0:2] 3[2:4]");
  EXPECT_EQ(on_mesh(flattened(row), 2), row);
}

TEST(PartialSums, OfSixteenBitFloatsAreFloat32) {
  EXPECT_EQ(partial_type({DType::kBFloat16, {2}}, Reduce::kSum).dtype, DType::kFloat);
  EXPECT_EQ(partial_type({DType::kBFloat16, {2}}, Reduce::kMax).dtype, DType::kBFloat16);
}

}  // namespace
}  // namespace tutti
