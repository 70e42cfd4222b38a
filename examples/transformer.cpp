// Trains a small GPT to add two numbers, and then has it add some that it has not seen.
//
// This is an ordinary single-device LibTorch program. On the device "tutti" it uses the whole machine.

#include <torch/nn/module.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>
#include <tutti/tutti.h>

#include <cstdio>
#include <string>
#include <vector>

#include "support/command_line.h"

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int64_t kDigits = 10;
constexpr int64_t kHeadSize = 16;
/// A sample is the digits of two numbers below 100 and then those of their sum, each from the last to the first.
constexpr int64_t kQuestionLength = 4;
constexpr int64_t kAnswerLength = 3;
constexpr const char* kUsage =
    R"(usage: transformer [DEVICE] [--steps N] [--batch N] [--heads N] [--layers N] [--plan GPU]
  DEVICE        tutti (the default), cpu, ...
  --plan GPU    train nothing, and predict a step on 1 to 8 of these: h100, a100, rtx4090 or t4)";

struct Block : nn::Module {
  explicit Block(int64_t width)
      : attention_norm(register_module("attention_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        qkv(register_module("qkv", nn::Linear(width, 3 * width))),
        out(register_module("out", nn::Linear(width, width))),
        mlp_norm(register_module("mlp_norm", nn::LayerNorm(nn::LayerNormOptions({width})))),
        up(register_module("up", nn::Linear(width, 4 * width))),
        down(register_module("down", nn::Linear(4 * width, width))) {}

  Tensor forward(Tensor x) {
    const std::vector<Tensor> heads = qkv(attention_norm(x)).unflatten(-1, {-1, kHeadSize}).transpose(1, 2).chunk(3, 1);
    const Tensor attended =
        torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
    x = x + out(attended.transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(mlp_norm(x))));
  }

  nn::LayerNorm attention_norm;
  nn::Linear qkv;
  nn::Linear out;
  nn::LayerNorm mlp_norm;
  nn::Linear up;
  nn::Linear down;
};

struct Gpt : nn::Module {
  Gpt(int64_t width, int layers)
      : tokens(register_module("tokens", nn::Embedding(kDigits, width))),
        positions(register_parameter("positions", torch::randn({kQuestionLength + kAnswerLength - 1, width}))),
        body(register_module("body", nn::Sequential())) {
    for (int layer = 0; layer < layers; ++layer) body->push_back(std::make_shared<Block>(width));
    body->push_back(nn::LayerNorm(nn::LayerNormOptions({width})));
    body->push_back(nn::Linear(width, kDigits));
  }

  /// The logits for each digit of the answer, given those before it.
  Tensor forward(const Tensor& samples) {
    return body->forward(tokens(samples.slice(1, 0, -1)) + positions).slice(1, kQuestionLength - 1);
  }

  nn::Embedding tokens;
  Tensor positions;
  nn::Sequential body;
};

/// One sum in seven is kept out of training.
Tensor draw_sums(int64_t count, bool held_out) {
  const Tensor all = torch::arange(10000);
  const Tensor pairs = all.masked_select((all % 7 == 0) == held_out);
  const Tensor drawn = pairs.index_select(0, torch::randint(pairs.size(0), {count}, torch::kLong)).unsqueeze(1);
  const Tensor number = drawn + 10000 * (drawn % 100 + drawn.floor_divide(100));
  return number.floor_divide(torch::pow(10, torch::arange(kQuestionLength + kAnswerLength))) % 10;
}

struct Options {
  std::string device = "tutti";
  int steps = 600;
  int batch = 256;
  int heads = 4;
  int layers = 2;
  std::string plan;
};

std::shared_ptr<Gpt> train(const Options& options) {
  const torch::Device device(options.device);
  torch::manual_seed(0);
  auto model = std::make_shared<Gpt>(options.heads * kHeadSize, options.layers);
  model->to(device);
  torch::optim::AdamW optimizer(model->parameters(), 3e-3);

  for (int step = 1; step <= options.steps; ++step) {
    const Tensor samples = draw_sums(options.batch, false).to(device);
    const Tensor answers = samples.slice(1, kQuestionLength).flatten();
    const Tensor loss = torch::cross_entropy_loss(model->forward(samples).flatten(0, 1), answers);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (options.plan.empty() && (step == 1 || step == options.steps || step % 100 == 0))
      std::printf("step %4d  loss %.4f\n", step, loss.item<double>());
  }
  if (device == tutti::device()) tutti::synchronize();
  return model;
}

void run(const std::vector<std::string>& words) {
  Options options;
  example::parse(words, options.device,
                 {{"--steps", &options.steps},
                  {"--batch", &options.batch},
                  {"--heads", &options.heads},
                  {"--layers", &options.layers},
                  {"--plan", &options.plan}});
  if (!options.plan.empty()) {
    options.steps = 1;
    std::fputs(tutti::to_text(tutti::plan([&] { train(options); }, {.assume = options.plan})).c_str(), stdout);
    return;
  }
  const std::shared_ptr<Gpt> model = train(options);

  const torch::NoGradGuard no_grad;
  const Tensor samples = draw_sums(1000, true).to(torch::Device(options.device));
  const Tensor right = (model->forward(samples).argmax(-1) == samples.slice(1, kQuestionLength)).all(1);
  std::printf("%d of 1000 unseen sums are right\n", right.sum().item<int>());
  if (samples.device() == tutti::device()) std::fputs(tutti::explain().c_str(), stdout);
}

}  // namespace

int main(int argc, char** argv) { return example::main_of(run, {argv + 1, argv + argc}, kUsage); }
