#include "kernels/work_stealing.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <thread>

namespace tutti::kernels {
namespace {

/// The calling thread is a member of a work-stealing pool whose other member has nothing to do.
class WorkStealingTest : public testing::Test {
 protected:
  ~WorkStealingTest() override {
    over_ = true;
    work_pool_.wake();
  }

  /// Holds each part of the calling thread's until the other member has begun one.
  void offer(int64_t length, RangeWork work) {
    std::atomic<bool> helped = false;
    WorkStealingPool::offer(length, 1, 3, [&](int64_t begin, int64_t end) {
      if (is_helper()) helped = true;
      while (!helped) std::this_thread::yield();
      work(begin, end);
    });
  }

  bool is_helper() const { return std::this_thread::get_id() == helper_.get_id(); }

 private:
  WorkStealingPool work_pool_;
  WorkStealingPool::Membership membership_{work_pool_};
  std::atomic<bool> over_ = false;
  std::jthread helper_{[&] { work_pool_.help_until([&] { return over_.load(); }); }};
};

TEST_F(WorkStealingTest, AnIdleMemberTakesPartsAndEachIsDoneOnce) {
  for (int64_t length = 6; length < 200; ++length) {
    std::vector<int> visits(length);
    offer(length, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++visits[i];
    });
    ASSERT_EQ(visits, std::vector<int>(length, 1));
  }
}

TEST_F(WorkStealingTest, AHelpersErrorIsThrownByTheOwner) {
  const auto fail_on_helper = [&](int64_t /*begin*/, int64_t /*end*/) {
    if (is_helper()) throw std::length_error("no room");
  };
  EXPECT_THROW(offer(12, fail_on_helper), std::length_error);
}

TEST(WorkStealingPool, AThreadWithoutOneDoesAllInOnePart) {
  std::vector<std::pair<int64_t, int64_t>> parts;
  WorkStealingPool::offer(100, 1, 3, [&](int64_t begin, int64_t end) { parts.emplace_back(begin, end); });
  EXPECT_EQ(parts, (std::vector<std::pair<int64_t, int64_t>>{{0, 100}}));
}

}  // namespace
}  // namespace tutti::kernels
