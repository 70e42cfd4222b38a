// `report` and `trace` with no Python to name parameters or to announce an optimizer's step.
#include <gmock/gmock.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <tutti/tutti.h>
#include <unistd.h>

#include <fstream>
#include <iterator>

namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(Report, NamesTheModulesItIsGivenAndCountsSteps) {
  tutti::configure({.devices = "2xcpu", .strategy = "data"});
  tutti::synchronize();
  tutti::reset_stats();
  torch::nn::Sequential model({{"my_layer", torch::nn::Linear(6, 8)}});
  model->to(tutti::device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  for (int step = 0; step < 5; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = model->forward(torch::ones({4, 6}).to(tutti::device())).square().mean();
    loss.backward();
    optimizer.step();
    loss.item<float>();
  }
  const std::filesystem::path path = testing::TempDir() + "tutti-report-" + std::to_string(getpid());
  const auto written = [&] {
    std::ifstream file(path);
    std::filesystem::remove(path);
    return std::string(std::istreambuf_iterator<char>(file), {});
  };
  tutti::report(path);
  EXPECT_THAT(written(), AllOf(HasSubstr("<code>f32[8, 6]</code>"), HasSubstr("<b>5</b>"), HasSubstr("No read cut")));
  tutti::report(path, model);
  EXPECT_THAT(written(), HasSubstr("<code>my_layer</code>"));
  tutti::trace(path, model);
  EXPECT_THAT(written(), HasSubstr(R"("module":"my_layer")"));
  EXPECT_THROW(tutti::report(path / "missing"), tutti::Error);
}

}  // namespace
