#include <gtest/gtest.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <sstream>

#include "tutti/tutti.h"

namespace {

torch::nn::Sequential make_model(torch::Device device) {
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(5, 8), torch::nn::BatchNorm1d(8), torch::nn::Linear(8, 2));
  model->to(device, torch::kDouble);
  return model;
}

struct Job {
  explicit Job(torch::Device where)
      : device(where),
        model(make_model(where)),
        optimizer(model->parameters(), torch::optim::AdamOptions(0.01).eps(1e-4)) {}

  void train(const torch::Tensor& batches) {
    for (const torch::Tensor& batch : batches.unbind()) {
      optimizer.zero_grad();
      model->forward(batch.to(device)).sin().mean().backward();
      optimizer.step();
    }
  }

  torch::Device device;
  torch::nn::Sequential model;
  torch::optim::Adam optimizer;
};

/// Trains on three devices, saves, and finishes on `device`. Loading without a location keeps tensors where they were.
void expect_resumes_on(torch::Device device, std::optional<torch::Device> location) {
  const torch::Tensor batches = torch::randn({5, 9, 5}, torch::kDouble);
  Job unbroken(torch::kCPU);
  unbroken.train(batches);

  tutti::configure({.devices = "3xcpu", .strategy = "data"});
  Job first(tutti::device());
  first.train(batches.slice(0, 0, 2));
  std::stringstream model_file;
  std::stringstream optimizer_file;
  torch::save(first.model, model_file);
  torch::save(first.optimizer, optimizer_file);

  tutti::configure({.devices = "2xcpu"});
  Job second(device);
  torch::load(second.model, model_file, location);
  torch::load(second.optimizer, optimizer_file, location);
  second.train(batches.slice(0, 2));

  for (const auto& [actual, expected] :
       {std::pair(second.model->named_parameters(), unbroken.model->named_parameters()),
        std::pair(second.model->named_buffers(), unbroken.model->named_buffers())}) {
    ASSERT_EQ(actual.keys(), expected.keys());
    for (const auto& item : actual) {
      EXPECT_EQ(item->device(), device) << item.key();
      EXPECT_TRUE(item->cpu().allclose(expected[item.key()], 1e-7, 1e-9)) << item.key();
    }
  }
}

TEST(Checkpoint, ResumesOnAPoolOfAnotherSize) { expect_resumes_on(tutti::device(), std::nullopt); }

TEST(Checkpoint, ResumesOnTheCpu) { expect_resumes_on(torch::kCPU, torch::kCPU); }

TEST(Checkpoint, AViewFromTheCpuLoadsOntoTutti) {
  const torch::Tensor expected = torch::arange(12).view({3, 4}).select(1, 2);
  std::stringstream file;
  torch::save(expected, file);
  torch::Tensor loaded;
  torch::load(loaded, file, tutti::device());
  EXPECT_EQ(loaded.device(), tutti::device());
  EXPECT_TRUE(loaded.cpu().equal(expected));
}

}  // namespace
