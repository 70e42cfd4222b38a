#include "observe/health.h"

#include <gmock/gmock.h>

namespace tutti {
namespace {

using enum Sighting::Kind;
using enum Sighting::State;
using testing::HasSubstr;

class Health : public testing::Test {
 protected:
  Health() {
    for (const char* name : {"a.weight", "a.bias", "b.weight", "b.bias"}) {
      evidence.parameters.push_back(
          {.name = name, .trainable_steps = 45, .reached = true, .largest_gradient = 1, .changed = true});
    }
  }

  std::string warning() const { return diagnose(evidence).value_or(""); }

  std::string nan_warning(std::vector<Sighting> sightings) {
    evidence.parameters[0].poisoned = true;
    evidence.nan = NanOrigin{7, std::move(sightings)};
    return warning();
  }

  Evidence evidence{.steps = 45, .parameters = {}};
};

TEST_F(Health, AParameterIsJudgedOnlyAfterEnoughSteps) {
  evidence.parameters[0].reached = false;
  EXPECT_THAT(warning(),
              HasSubstr("after 45 steps, 1 of 4 parameters is not learning.\n- No gradient reaches a.weight."));
  evidence.parameters[0].trainable_steps = kLeastSteps - 1;
  EXPECT_EQ(warning(), "");
}

TEST_F(Health, AZeroBiasCountsOnlyWithItsWeight) {
  evidence.parameters[1].zeros_in_a_row = kLeastZeros;
  EXPECT_EQ(warning(), "");
  evidence.parameters[0].zeros_in_a_row = kLeastZeros;
  EXPECT_THAT(warning(), HasSubstr("all zero for a.weight, a.bias. It vanishes at or after layer 'a'."));
  evidence.blockages = {{"MulBackward0", "b.bias"}, {"torch::autograd::CppNode<my::Gate>", "a.bias"}};
  EXPECT_THAT(warning(), HasSubstr("It vanishes at Gate after layer 'a'."));
}

TEST_F(Health, ALossThatHasBeenMetIsNotOneThatNeverGaveAGradient) {
  for (ParameterFacts& parameter : evidence.parameters) parameter.zeros_in_a_row = kLeastZeros;
  EXPECT_EQ(warning(), "");
  for (ParameterFacts& parameter : evidence.parameters) parameter.largest_gradient = 0;
  EXPECT_THAT(warning(), HasSubstr("4 of 4"));
}

TEST_F(Health, StandingStillProvesNothingIfTheGradientIsFaintOrAnOptimizerHoldsIt) {
  ParameterFacts& bias = evidence.parameters[1];
  bias.changed = false;
  EXPECT_THAT(warning(), HasSubstr("No optimizer updates a.bias."));
  bias.largest_gradient = 1e-8;
  EXPECT_EQ(warning(), "");
  evidence.knows_optimizers = true;
  EXPECT_THAT(warning(), HasSubstr("No optimizer updates a.bias."));
  bias.held = true;
  EXPECT_EQ(warning(), "");
}

TEST_F(Health, ANanBetweenLayersNamesBoth) {
  EXPECT_THAT(nan_warning({{kOutput, "a"}, {kInput, "b", kNan}, {kOutput, "b", kNan}, {kGradient, "b", kNan}}),
              HasSubstr("step 7, in the forward pass, in the input of layer 'b', after layer 'a'."));
}

TEST_F(Health, AnOverflowIsBlamedAndAMaskIsNot) {
  EXPECT_THAT(nan_warning({{kData, "m", kInfinite}, {kOutput, "m"}, {kOutput, "a", kInfinite}, {kOutput, "b", kNan}}),
              HasSubstr("the output of layer 'a'."));
  EXPECT_THAT(nan_warning({{kData, "m", kInfinite}, {kGradient, "b"}, {kGradient, "a", kNan}}),
              HasSubstr("in the backward pass, between layer 'a' and layer 'b'."));
}

}  // namespace
}  // namespace tutti
