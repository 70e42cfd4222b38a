#include <gmock/gmock.h>
#include <torch/torch.h>
#include <tutti/tutti.h>

#include <cstdlib>
#include <iostream>

namespace {

/// 16 GiB of weights, and 64 GiB with their gradients and Adam's moments.
void train_one_step() {
  const torch::Tensor weight = torch::zeros({65536, 65536}, tutti::device()).requires_grad_();
  torch::optim::Adam adam({weight});
  torch::ones({8, 65536}, tutti::device()).mm(weight).tanh().sum().backward();
  adam.step();
  tutti::synchronize();
}

void plan_and_exit() {
  tutti::configure({.memory = "60GiB"});
  const std::vector<tutti::Fit> fits = tutti::plan(train_one_step, {.assume = "a100", .gpus = {1, 2}});
  std::cout << tutti::to_text(fits);
  std::cerr << "on one: " << fits[0].fits << ", on two: " << fits[1].fits << " in " << (fits[1].peak_bytes >> 30)
            << " GiB";
  std::_Exit(0);
}

TEST(PlanDeathTest, FindsThatAdamNeedsASecondGpu) {
  // It needs a process in which no pool has started.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(plan_and_exit(), testing::ExitedWithCode(0), "on one: 0, on two: 1 in [345][0-9] GiB");
}

}  // namespace
