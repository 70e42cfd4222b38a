#include "devices/speed_cache.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

namespace tutti {
namespace {

namespace fs = std::filesystem;

class SpeedCacheTest : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "tutti_cache_XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root_ = name;
  }

  void TearDown() override { fs::remove_all(root_); }

  fs::path folder() const { return root_ / "tutti"; }

  /// What cannot be stored outlives a test, so each has keys of its own.
  std::string key() const { return root_.filename(); }

  /// Whether the figures had to be measured.
  bool measures(const fs::path& where, const std::string& key, const std::vector<double>& truth = {3e10, 2.5e-6}) {
    bool measured = false;
    const std::vector<double> figures = cached_figures(where, key, truth.size(), [&] {
      measured = true;
      return truth;
    });
    EXPECT_EQ(figures.size(), truth.size());
    for (size_t i = 0; i < figures.size(); ++i) EXPECT_NEAR(figures[i] / truth[i], 1, 0.05);
    return measured;
  }
  bool measures() { return measures(folder(), key()); }

  fs::path file() const { return fs::directory_iterator(folder())->path(); }

  std::string text() const {
    std::ifstream stream(file());
    return {std::istreambuf_iterator<char>(stream), {}};
  }

 private:
  fs::path root_;
};

TEST_F(SpeedCacheTest, TheFirstRunGetsTheSameRoundedFiguresAsLaterOnes) {
  const std::vector<double> first = cached_figures(folder(), key(), 1, [] { return std::vector{1000.0}; });
  EXPECT_EQ(first, std::vector{1024.0});
  EXPECT_EQ(cached_figures(folder(), key(), 1, [] { return std::vector{5.0}; }), first);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
}

TEST_F(SpeedCacheTest, AnotherKeyOrCountIsMeasuredAgain) {
  EXPECT_TRUE(measures());
  EXPECT_FALSE(measures());
  EXPECT_TRUE(measures(folder(), key() + ", a new GPU"));
  EXPECT_FALSE(measures());
  EXPECT_TRUE(measures(folder(), key(), {3e10}));
  EXPECT_TRUE(measures(folder(), key(), {3e10, 1, 2}));
}

TEST_F(SpeedCacheTest, WhatABusyMachineMeasuredLastsOnlyUntilACalmStart) {
  const auto start = [&](double truth, bool busy_before, bool busy_after) {
    bool measured = false;
    const auto measure = [&] {
      measured = true;
      return std::vector{truth};
    };
    return cached_figures(folder(), key(), 1, measure, [&] { return measured ? busy_after : busy_before; }).front();
  };
  EXPECT_EQ(start(2, true, false), 2);
  EXPECT_EQ(start(4, true, true), 2);
  EXPECT_EQ(start(8, false, true), 2);
  EXPECT_EQ(start(16, false, false), 16);
  EXPECT_EQ(start(32, true, true), 16);
}

TEST_F(SpeedCacheTest, AFileCutShortAnywhereIsReplaced) {
  measures();
  const std::string whole = text();
  for (size_t length = 0; length + 1 < whole.size(); ++length) {
    fs::resize_file(file(), length);
    EXPECT_TRUE(measures()) << length;
    EXPECT_EQ(text(), whole);
  }
}

TEST_F(SpeedCacheTest, AFileWithAnyCharacterChangedIsReplaced) {
  measures();
  const std::string whole = text();
  for (size_t place = 0; place + 1 < whole.size(); ++place) {
    std::string damaged = whole;
    damaged[place] = damaged[place] == '7' ? '8' : '7';
    std::ofstream(file()) << damaged;
    EXPECT_TRUE(measures()) << damaged;
  }
  EXPECT_FALSE(measures());
}

TEST_F(SpeedCacheTest, AbsurdFiguresAreReplaced) {
  measures();
  for (const char* figures : {"9000 -9000\nsum 0", "-2147483648 0\nsum -2147483648", "nan inf\nsum 0"}) {
    std::ofstream(file()) << key() << '\n' << figures << '\n';
    EXPECT_TRUE(measures()) << figures;
  }
}

TEST_F(SpeedCacheTest, WhatCannotBeStoredLastsAsLongAsTheProcess) {
  // Unlike a folder's permissions, a file in its way stops root too.
  std::ofstream(folder()) << "in the way";
  EXPECT_TRUE(measures());
  EXPECT_FALSE(measures());
  EXPECT_TRUE(measures({}, key() + ", no home"));
  EXPECT_FALSE(measures({}, key() + ", no home"));
}

TEST_F(SpeedCacheTest, AFailedWriteLeavesNoTemporaryFile) {
  measures();
  const fs::path path = file();
  fs::remove(path);
  fs::create_directories(path / "in the way");
  EXPECT_TRUE(measures());
  EXPECT_FALSE(measures());
  EXPECT_EQ(std::distance(fs::directory_iterator(folder()), {}), 1);
}

}  // namespace
}  // namespace tutti
