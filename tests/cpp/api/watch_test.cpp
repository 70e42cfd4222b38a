// `watch` with no Python to tell it about layers or optimizers.
#include <gmock/gmock.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <tutti/tutti.h>

namespace {

namespace nn = torch::nn;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct NetImpl : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return last(between(norm(first(x)))); }

  nn::Linear first = register_module("first", nn::Linear(6, 8));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(8));
  nn::Linear last = register_module("last", nn::Linear(8, 2));
  torch::Tensor (*between)(const torch::Tensor&) = torch::relu;
};
TORCH_MODULE(Net);

class Watch : public testing::TestWithParam<const char*>, c10::WarningHandler {
 protected:
  Watch() {
    tutti::configure({.devices = "2xcpu", .strategy = "data"});
    torch::manual_seed(0);
    model = Net();
    tutti::watch(model);
    model->to(torch::Device(GetParam()));
  }

  template <typename Optimizer = torch::optim::SGD>
  void train(const std::vector<torch::Tensor>& parameters, int steps = 50, int passes = 1) {
    Optimizer optimizer(parameters, 0.01);
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      for (int pass = 0; pass < passes; ++pass) {
        const auto x = torch::randn({12, 6}).to(torch::Device(GetParam()));
        torch::mse_loss(model(x), x.slice(1, 0, 2)).backward();
      }
      optimizer.step();
    }
  }

  void process(const c10::Warning& warning) override { warnings.push_back(warning.msg()); }

  std::vector<std::string> warnings;
  c10::WarningUtils::WarningHandlerGuard guard{this};
  Net model = nullptr;
};

INSTANTIATE_TEST_SUITE_P(Devices, Watch, testing::Values("cpu", "tutti"));

TEST_P(Watch, IsSilentForAHealthyModelWithHooksAndLongAccumulation) {
  int calls = 0;
  model->last->bias.register_hook([&](const torch::Tensor&) { ++calls; });
  train(model->parameters(), 1, 64);
  train(model->parameters());
  EXPECT_EQ(calls, 114);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Watch, WarnsOnceOfADetachThoughCalledTwice) {
  tutti::watch(*model);
  model->between = [](const torch::Tensor& x) { return x.detach(); };
  train<torch::optim::Adam>(model->parameters());
  EXPECT_THAT(warnings,
              ElementsAre(HasSubstr("No gradient reaches first.weight, first.bias, norm.weight, norm.bias.")));
  train(model->parameters());
  model = nullptr;
  EXPECT_EQ(warnings.size(), 1);
}

TEST_P(Watch, FindsADeadRelu) {
  model->norm->bias.detach().fill_(-100);
  train(model->parameters());
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("last.weight. It vanishes at Relu after layer 'norm'.")));
}

TEST_P(Watch, SeesThatHalfOfTheModelNeverChanges) {
  train(model->last->parameters());
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("No optimizer updates first.weight, norm.weight, norm.bias.")));
}

TEST_P(Watch, SeesInTheEndThatNothingEverSteps) {
  train(Net()->parameters(), 560);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("No optimizer updates first.weight")));
}

TEST_P(Watch, PlacesALateNan) {
  train(model->parameters(), 60);
  model->between = [](const torch::Tensor& x) { return x.mul(0).sqrt(); };
  train(model->parameters(), 10);
  EXPECT_THAT(warnings,
              ElementsAre(HasSubstr("step 61, in the backward pass, between layer 'norm' and layer 'last'.")));
}

TEST_P(Watch, JudgesAShortRunWhenTheModelIsDropped) {
  model->between = [](const torch::Tensor& x) { return x.detach(); };
  train(model->parameters(), 15);
  EXPECT_THAT(warnings, IsEmpty());
  model = nullptr;
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("No gradient reaches first.weight")));
}

TEST(WatchInput, IsChecked) {
  EXPECT_THROW(tutti::watch(Net(nullptr)), tutti::Error);
  EXPECT_THROW(tutti::watch(nn::Module()), tutti::Error);
  const auto computed = torch::ones(2, torch::requires_grad()).exp();
  EXPECT_THROW(tutti::watch_parameters(std::array{tutti::NamedParameter{"x", &computed}}), tutti::Error);
}

}  // namespace
