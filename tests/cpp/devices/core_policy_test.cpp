#include "devices/core_policy.h"

#include <gtest/gtest.h>

#include <utility>

namespace tutti {
namespace {

using Pins = std::vector<std::vector<int>>;

/// Numbered as many servers are: sockets alternate, and the siblings come after all the cores.
CpuLimits machine(int cores, int sockets = 1, int siblings = 1) {
  CpuLimits limits;
  for (int id = 0; id < cores * siblings; ++id) limits.cpus.push_back({id, id % cores, id % sockets, id % sockets});
  return limits;
}

/// The number of groups and the threads of each.
std::pair<int, int> sizes(const CpuLimits& limits, int devices = 0) {
  const std::vector<CoreGroup> groups = divide_cores(limits, devices);
  for (const CoreGroup& group : groups) EXPECT_EQ(group.threads, groups.front().threads);
  return {groups.size(), groups.front().threads};
}

Pins pins(const CpuLimits& limits, int devices = 0) {
  Pins result;
  for (const CoreGroup& group : divide_cores(limits, devices)) result.push_back(group.cpus);
  return result;
}

TEST(CorePolicyTest, ChoosesADeviceForEachCoreUpToEight) {
  for (int cores = 1; cores <= 8; ++cores) EXPECT_EQ(sizes(machine(cores, 1, 2)), std::pair(cores, 1));
}

TEST(CorePolicyTest, ChoosesEqualGroupsThatLeaveFewCoresIdle) {
  EXPECT_EQ(sizes(machine(9)), std::pair(8, 1));
  EXPECT_EQ(sizes(machine(10)), std::pair(5, 2));
  EXPECT_EQ(sizes(machine(12)), std::pair(6, 2));
  EXPECT_EQ(sizes(machine(64, 2, 2)), std::pair(8, 8));
}

TEST(CorePolicyTest, PrefersGroupsThatStayOnOneSocket) {
  EXPECT_EQ(sizes(machine(28, 1)), std::pair(7, 4));
  EXPECT_EQ(sizes(machine(28, 2)), std::pair(4, 7));
}

TEST(CorePolicyTest, KeepsSiblingsAndSocketsTogether) {
  EXPECT_EQ(pins(machine(4, 2, 2)), (Pins{{0, 4}, {2, 6}, {1, 5}, {3, 7}}));
  EXPECT_EQ(pins(machine(4, 2, 2), 2), (Pins{{0, 2, 4, 6}, {1, 3, 5, 7}}));
}

TEST(CorePolicyTest, UsesOnlyTheMask) {
  const CpuLimits limits{.cpus = {{3, 3, 0, 0}, {9, 1, 0, 0}, {11, 3, 0, 0}}, .quota = {}};
  EXPECT_EQ(pins(limits), (Pins{{9}, {3, 11}}));
}

TEST(CorePolicyTest, SpareCoresAddNoThreads) {
  EXPECT_EQ(sizes(machine(5), 2), std::pair(2, 2));
  EXPECT_EQ(pins(machine(5), 2), (Pins{{0, 1}, {2, 3, 4}}));
}

TEST(CorePolicyTest, DoesNotPinOneDeviceOrMoreDevicesThanCores) {
  EXPECT_EQ(sizes(machine(4), 1), std::pair(1, 4));
  EXPECT_EQ(pins(machine(4), 1), Pins(1));
  EXPECT_EQ(sizes(machine(2, 1, 2), 3), std::pair(3, 1));
  EXPECT_EQ(pins(machine(2, 1, 2), 3), Pins(3));
}

TEST(CorePolicyTest, AQuotaBelowTheMaskLimitsThreadsAndPinsNothing) {
  CpuLimits limits = machine(64);
  limits.quota = 3.5;
  EXPECT_EQ(pins(limits), Pins(4));
  EXPECT_EQ(sizes(limits, 2), std::pair(2, 2));
  limits.quota = 0.2;
  EXPECT_EQ(sizes(limits), std::pair(1, 1));
}

TEST(CorePolicyTest, AQuotaThatCoversTheMaskChangesNothing) {
  CpuLimits limits = machine(2);
  limits.quota = 16;
  EXPECT_EQ(pins(limits), (Pins{{0}, {1}}));
}

}  // namespace
}  // namespace tutti
