#include "kernels/crew.h"

#include <gtest/gtest.h>

#include <stdexcept>
#include <thread>

namespace tutti::kernels {
namespace {

/// The calling thread is a member of a crew whose other member has nothing to do.
class CrewTest : public testing::Test {
 protected:
  ~CrewTest() override {
    over_ = true;
    crew_.wake();
  }

  /// Holds each part of the calling thread's until the other member has begun one.
  void offer(int64_t length, RangeWork work) {
    std::atomic<bool> helped = false;
    Crew::offer(length, 1, 3, [&](int64_t begin, int64_t end) {
      if (is_helper()) helped = true;
      while (!helped) std::this_thread::yield();
      work(begin, end);
    });
  }

  bool is_helper() const { return std::this_thread::get_id() == helper_.get_id(); }

 private:
  Crew crew_;
  Crew::Membership membership_{crew_};
  std::atomic<bool> over_ = false;
  std::jthread helper_{[&] { crew_.help_until([&] { return over_.load(); }); }};
};

TEST_F(CrewTest, AnIdleMemberTakesPartsAndEachIsDoneOnce) {
  for (int64_t length = 6; length < 200; ++length) {
    std::vector<int> visits(length);
    offer(length, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) ++visits[i];
    });
    ASSERT_EQ(visits, std::vector<int>(length, 1));
  }
}

TEST_F(CrewTest, AHelpersErrorIsThrownByTheOwner) {
  const auto fail_on_helper = [&](int64_t /*begin*/, int64_t /*end*/) {
    if (is_helper()) throw std::length_error("no room");
  };
  EXPECT_THROW(offer(12, fail_on_helper), std::length_error);
}

TEST(Crew, AThreadWithoutOneDoesAllInOnePart) {
  std::vector<std::pair<int64_t, int64_t>> parts;
  Crew::offer(100, 1, 3, [&](int64_t begin, int64_t end) { parts.emplace_back(begin, end); });
  EXPECT_EQ(parts, (std::vector<std::pair<int64_t, int64_t>>{{0, 100}}));
}

}  // namespace
}  // namespace tutti::kernels
