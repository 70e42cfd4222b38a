#include "observe/journal.h"

#include <gmock/gmock.h>

namespace tutti {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

double now = 0;

class JournalTest : public testing::Test {
 protected:
  void read(Journal::Contents contents) {
    journal.launched("a value is read", contents);
    journal.read_at([] { return std::string("train.py:7"); });
  }
  void step(Journal::Contents contents = {true, true}) { journal.launched("an optimizer has stepped", contents); }

  Journal journal{[] { return now; }};
};

TEST_F(JournalTest, AdvisesOnceWhenPlanningTakesOverAFifthOfTheTime) {
  journal.planned(100);
  for (int i = 0; i < 5; ++i) step();
  now += 100;
  journal.planned(19);
  EXPECT_EQ(journal.take_advice(), std::nullopt);
  journal.planned(2);
  EXPECT_THAT(journal.take_advice(), testing::Optional(testing::HasSubstr("planning has taken 21% of the time")));
  EXPECT_EQ(journal.take_advice(), std::nullopt);
}

TEST_F(JournalTest, AdvisesOnceOnTheOpThatHoldsTheHostLongest) {
  for (int i = 0; i < 5; ++i) step();
  now += 20;
  journal.fell_back("aten::unique", 3);
  journal.fell_back("vision::nms", 6);
  EXPECT_EQ(journal.take_advice(), std::nullopt);
  journal.fell_back("vision::nms", 1);
  EXPECT_THAT(journal.take_advice(), testing::Optional(testing::ContainsRegex("50%.*vision::nms.*register_rule")));
  EXPECT_EQ(journal.take_advice(), std::nullopt);
}

TEST_F(JournalTest, AReadThatLaunchesTheWholeStepIsNotEarly) {
  for (int i = 0; i < 3; ++i) {
    journal.recorded(true);
    read({true, true});
  }
  EXPECT_EQ(journal.history().steps, 3);
  EXPECT_THAT(journal.history().early_reads, IsEmpty());
}

TEST_F(JournalTest, AReadBetweenUnscalingAndTheUpdateIsEarly) {
  for (int i = 0; i < 3; ++i) {
    journal.recorded(true);
    read({true, true});
    step({.update = true});
  }
  EXPECT_EQ(journal.history().steps, 3);
  EXPECT_THAT(journal.history().early_reads, ElementsAre(Pair("train.py:7", 3)));
}

TEST_F(JournalTest, AForwardPassIsReadEarlyOnlyIfItsStepGoesOn) {
  journal.recorded(true);
  read({});
  EXPECT_THAT(journal.history().early_reads, IsEmpty());
  step();
  EXPECT_THAT(journal.history().early_reads, ElementsAre(Pair("train.py:7", 1)));
}

TEST_F(JournalTest, AccumulationIsOneStep) {
  journal.launched("a new forward pass begins", {.backward = true});
  step();
  EXPECT_EQ(journal.history().steps, 1);
}

TEST_F(JournalTest, OnlyAnIdlePoolBetweenStepsWaitsForData) {
  const auto upload_after = [&](double seconds, bool idle) {
    now += seconds;
    journal.uploading(idle);
  };
  upload_after(100, true);
  step();
  upload_after(1, false);
  step();
  now += 2;
  journal.run_finished(true);
  upload_after(4, true);
  step();
  journal.run_finished(true);
  upload_after(100, true);
  EXPECT_EQ(journal.history().data_seconds, 4);
  EXPECT_EQ(journal.history().seconds, 7);
}

}  // namespace
}  // namespace tutti
