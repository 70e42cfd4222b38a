#include "plan/resize/size_model.h"

#include <gtest/gtest.h>

#include <random>

namespace tutti {
namespace {

/// What a plan might make of a batch and a length.
Ints products_of(int64_t batch, int64_t length) { return {batch * length, 8 * length * length, 3 * batch, 64}; }

SizeModel model_of(std::initializer_list<Ints> samples) {
  SizeModel model;
  for (const Ints& known : samples) model.add(known, products_of(known[0], known[1]));
  return model;
}

/// Empty if the model declines.
Ints predicted(const SizeModel& model, const Ints& known, size_t count = 4) {
  Ints sizes;
  const auto prediction = model.predict(known);
  for (size_t place = 0; prediction && place < count; ++place)
    sizes.push_back((*prediction)[model.column_of(place)].value_or(-1));
  return sizes;
}

TEST(SizeModel, TwoSamplesThatDifferInBothSizesExplainBoth) {
  EXPECT_EQ(predicted(model_of({{8, 33}, {6, 50}}), {5, 4001}), products_of(5, 4001));
}

TEST(SizeModel, ASizeThatHasNeverChangedMustStay) {
  const SizeModel model = model_of({{8, 33}, {8, 34}});
  EXPECT_EQ(predicted(model, {8, 64}), products_of(8, 64));
  EXPECT_EQ(predicted(model, {6, 64}), Ints{});
}

TEST(SizeModel, AChanceRelationMustHoldUntilASampleBreaksIt) {
  EXPECT_EQ(predicted(model_of({{8, 16}, {4, 32}}), {4, 16}), Ints{});
  EXPECT_EQ(predicted(model_of({{8, 16}, {4, 32}}), {2, 64}), products_of(2, 64));
  EXPECT_EQ(predicted(model_of({{8, 16}, {4, 32}, {4, 16}}), {3, 7}), products_of(3, 7));
}

TEST(SizeModel, HalfOfAnOddSizeIsNotPredictedAndARoundedHalfIsNotExplained) {
  SizeModel model;
  model.add(Ints{34}, Ints{17});
  model.add(Ints{36}, Ints{18});
  EXPECT_EQ(predicted(model, {38}, 1), Ints{19});
  EXPECT_EQ(predicted(model, {35}, 1), Ints{-1});
  model.add(Ints{35}, Ints{18});
  EXPECT_FALSE(model.explains(model.column_of(0)));
}

TEST(SizeModel, ItMayDeclineButNeverErrs) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the same cases in every run
  const auto draw = [&] {
    return Ints{static_cast<int64_t>(2 + random() % 8), static_cast<int64_t>(2 + random() % 15)};
  };
  int answered = 0;
  for (int round = 0; round < 2000; ++round) {
    const Ints known = draw();
    const Ints sizes = predicted(model_of({draw(), draw()}), known);
    if (sizes.empty()) continue;
    ++answered;
    ASSERT_EQ(sizes, products_of(known[0], known[1]));
  }
  EXPECT_GT(answered, 1000);
}

}  // namespace
}  // namespace tutti
