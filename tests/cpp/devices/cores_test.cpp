#include "devices/cores.h"

#include <ATen/Parallel.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/ones.h>
#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <filesystem>
#include <set>
#include <string>
#include <thread>

namespace tutti {
namespace {

std::set<int> thread_ids() {
  std::set<int> ids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
    ids.insert(std::stoi(entry.path().filename()));
  }
  return ids;
}

std::vector<int> cpus_of(int thread) {
  cpu_set_t mask{};
  EXPECT_EQ(sched_getaffinity(thread, sizeof(mask), &mask), 0);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  return cpus;
}

/// The masks of a new thread that adopts `group` and of every thread that ATen, MKL and oneDNN then start for it.
std::vector<std::vector<int>> masks_of_team(const CoreGroup& group) {
  std::vector<std::vector<int>> masks;
  std::thread([&] {
    at::get_num_threads();  // may start ATen's pool for quantized ops, which is not part of the team
    const std::set<int> before = thread_ids();
    adopt_cores(group);
    const at::Tensor matrix = at::ones({512, 512});
    matrix.mm(matrix.exp());
    at::conv2d(at::ones({8, 16, 32, 32}), at::ones({16, 16, 3, 3}));
    EXPECT_EQ(at::get_num_threads(), group.threads);
    for (const int id : thread_ids()) {
      if (id == gettid() || !before.contains(id)) masks.push_back(cpus_of(id));
    }
  }).join();
  return masks;
}

TEST(CoresTest, ATeamHasTheThreadsAndCoresOfItsGroup) {
  const std::vector<int> own_cpus = cpus_of(0);
  const int own_threads = at::get_num_threads();
  const std::vector<int> last = {own_cpus.back()};
  for (const int threads : {1, 3}) {
    EXPECT_EQ(masks_of_team({.cpus = last, .threads = threads}), std::vector(threads, last));
  }
  EXPECT_EQ(cpus_of(0), own_cpus);
  EXPECT_EQ(at::get_num_threads(), own_threads);
}

TEST(CoresTest, TheUsersThreadCountStaysWithTheUsersThread) {
  const int original = at::get_num_threads();
  at::set_num_threads(5);
  for (const int threads : {1, 2}) EXPECT_EQ(masks_of_team({.cpus = {}, .threads = threads}).size(), threads);
  EXPECT_EQ(at::get_num_threads(), 5);
  at::set_num_threads(original);
}

TEST(CoresTest, GroupsRespectTheAffinityMask) {
  if (std::getenv("OMP_PROC_BIND") != nullptr) GTEST_SKIP() << "OpenMP's places stand for the mask";
  cpu_set_t original{};
  ASSERT_EQ(sched_getaffinity(0, sizeof(original), &original), 0);
  cpu_set_t one{};
  CPU_SET(cpus_of(0).back(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  const std::vector<CoreGroup> groups = core_groups(0);
  ASSERT_EQ(sched_setaffinity(0, sizeof(original), &original), 0);
  ASSERT_EQ(groups.size(), 1);
  EXPECT_EQ(groups[0].threads, 1);
}

}  // namespace
}  // namespace tutti
