#include "observe/wait_line.h"

#include <gtest/gtest.h>

namespace tutti {
namespace {

/// What is printed during `count` waits of `length` seconds, with a `pause` after each.
std::string series_of_waits(WaitLine& line, int count, double length, double pause, double now = 0) {
  std::string printed;
  for (int i = 0; i < count; ++i, now += length + pause) {
    printed += line.begin("compiling kernels", now);
    printed += line.tick(now + length / 2);
    printed += line.end(now + length);
  }
  return printed;
}

TEST(WaitLine, CountsTheSecondsOfALongWaitOnATerminalAndErasesThem) {
  WaitLine line(true);
  EXPECT_EQ(line.begin("planning", 100), "");
  EXPECT_EQ(line.tick(101.9), "");
  EXPECT_EQ(line.tick(102.1), "\r\033[Ktutti: planning, 2 s");
  EXPECT_EQ(line.tick(102.3), "");
  EXPECT_EQ(line.tick(103.1), "\r\033[Ktutti: planning, 3 s");
  EXPECT_EQ(line.end(103.5), "\r\033[K");
  EXPECT_EQ(line.tick(110), "");
}

TEST(WaitLine, GivesALogOneLineInAll) {
  WaitLine line(false);
  EXPECT_EQ(series_of_waits(line, 3, 60, 60), "tutti: compiling kernels, which takes a while.\n");
}

TEST(WaitLine, TakesShortWaitsThatFollowEachOtherForOne) {
  WaitLine line(true);
  EXPECT_EQ(series_of_waits(line, 8, 0.25, 0), "");
  EXPECT_EQ(line.begin("compiling kernels", 2), "\r\033[Ktutti: compiling kernels, 8 done, 2 s");
}

TEST(WaitLine, IsSilentInALoopThatMostlyTrains) {
  WaitLine line(true);
  EXPECT_EQ(series_of_waits(line, 1000, 0.1, 0.2), "");
  series_of_waits(line, 1, 600, 0, 1000);
  series_of_waits(line, 10, 0.1, 0.2, 1600);
  EXPECT_EQ(series_of_waits(line, 1000, 0.1, 0.2, 1603), "");
}

TEST(WaitLine, LastsUntilTheLastOfOverlappingWaitsEnds) {
  WaitLine line(true);
  line.begin("planning", 0);
  line.begin("compiling kernels", 1);
  EXPECT_EQ(line.end(1.5), "");
  EXPECT_EQ(line.tick(2.5), "\r\033[Ktutti: compiling kernels, 1 done, 2 s");
  EXPECT_EQ(line.end(3), "\r\033[K");
}

}  // namespace
}  // namespace tutti
