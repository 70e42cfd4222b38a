#include "backend/trace/flush_policy.h"

#include <gtest/gtest.h>

namespace tutti {
namespace {

TEST(FlushPolicy, AForwardPassLaunchesTheUpdateBeforeIt) {
  FlushPolicy policy;
  EXPECT_FALSE(policy.flushes_before_forward(10));
  policy.note_update();
  EXPECT_TRUE(policy.flushes_before_forward(10));
  policy.clear_backlog();
  EXPECT_TRUE(policy.has_pending_updates());
  policy.clear_updates();
  EXPECT_FALSE(policy.flushes_before_forward(10));
}

TEST(FlushPolicy, AccumulatedGradientsLaunchAtASoftBound) {
  FlushPolicy policy;
  EXPECT_FALSE(policy.flushes_before_forward(FlushPolicy::kSoftOps - 1));
  EXPECT_TRUE(policy.flushes_before_forward(FlushPolicy::kSoftOps));
  policy.note_upload(FlushPolicy::kSoftBytes - 1);
  EXPECT_FALSE(policy.flushes_before_forward(1));
  policy.note_upload(1);
  EXPECT_TRUE(policy.flushes_before_forward(1));
  policy.clear_backlog();
  EXPECT_FALSE(policy.flushes_before_forward(1));
}

TEST(FlushPolicy, OnlyAHardBoundLaunchesInTheMiddleOfAStep) {
  EXPECT_FALSE(FlushPolicy::flushes_after_op(FlushPolicy::kHardOps - 1));
  EXPECT_TRUE(FlushPolicy::flushes_after_op(FlushPolicy::kHardOps));
  FlushPolicy policy;
  policy.note_upload(FlushPolicy::kHardBytes - 1);
  EXPECT_FALSE(policy.must_flush_at_upload(1));
  policy.note_upload(1);
  EXPECT_TRUE(policy.must_flush_at_upload(1));
}

TEST(FlushPolicy, AnUploadOntoAnEmptyTapeStartsANewBacklog) { EXPECT_TRUE(FlushPolicy().must_flush_at_upload(0)); }

TEST(FlushPolicy, AThreadThatOnlyPrefetchesLaunchesNothingAtASoftBound) {
  const std::thread::id trainer = std::this_thread::get_id();
  const std::thread::id prefetcher;
  FlushPolicy policy;
  policy.note_op(trainer);
  EXPECT_FALSE(policy.may_flush_at_upload(FlushPolicy::kSoftOps - 1, trainer));
  EXPECT_TRUE(policy.may_flush_at_upload(FlushPolicy::kSoftOps, trainer));
  EXPECT_FALSE(policy.may_flush_at_upload(FlushPolicy::kSoftOps, prefetcher));
}

TEST(FlushPolicy, TheTapeIsSweptEachTimeThatItDoublesAndLaunchesIfHalfIsDead) {
  FlushPolicy policy;
  EXPECT_TRUE(policy.is_sweep_due(100));
  EXPECT_FALSE(policy.note_sweep(100, 51));
  EXPECT_FALSE(policy.is_sweep_due(101));
  EXPECT_TRUE(policy.is_sweep_due(102));
  EXPECT_TRUE(policy.note_sweep(102, 51));
  policy.clear_backlog();
  EXPECT_TRUE(policy.is_sweep_due(1));
}

TEST(FlushPolicy, AReadLaunchesEverythingOnceMuchIsSearchedOrHeld) {
  FlushPolicy policy;
  policy.note_read(FlushPolicy::kMostSearched / 2);
  EXPECT_FALSE(policy.has_searched_too_much());
  policy.note_read(FlushPolicy::kMostSearched / 2);
  EXPECT_TRUE(policy.has_searched_too_much());
  policy.clear_backlog();
  EXPECT_FALSE(policy.has_searched_too_much());
  EXPECT_FALSE(FlushPolicy::holds_too_much(FlushPolicy::kSoftBytes - 1));
  EXPECT_TRUE(FlushPolicy::holds_too_much(FlushPolicy::kSoftBytes));
}

TEST(FlushPolicy, ADroppedStepIsLaunchedOnce) {
  FlushPolicy policy;
  EXPECT_FALSE(policy.take_dropped_step());
  policy.note_dropped_step();
  EXPECT_TRUE(policy.take_dropped_step());
  EXPECT_FALSE(policy.take_dropped_step());
}

TEST(FlushPolicy, OnlyALongRunOnCpusHoldsTheCallerToOneRunAhead) {
  FlushPolicy policy;
  EXPECT_EQ(policy.runs_allowed(), std::nullopt);
  policy.note_launch(FlushPolicy::kLongRunSeconds, /*on_cpus=*/true);
  EXPECT_EQ(policy.runs_allowed(), 2U);
  policy.note_launch(1.0, /*on_cpus=*/true);
  EXPECT_EQ(policy.runs_allowed(), 1U);
  policy.note_launch(1.0, /*on_cpus=*/false);
  EXPECT_EQ(policy.runs_allowed(), 2U);
  EXPECT_FALSE(policy.end_launches());
  EXPECT_EQ(policy.runs_allowed(), std::nullopt);
}

TEST(FlushPolicy, ALaunchWithoutAPlanIsReportedOnceEvenIfAnotherFollows) {
  FlushPolicy policy;
  policy.note_launch(std::nullopt, /*on_cpus=*/true);
  policy.note_launch(1.0, /*on_cpus=*/true);
  EXPECT_TRUE(policy.end_launches());
  EXPECT_FALSE(policy.end_launches());
}

}  // namespace
}  // namespace tutti
