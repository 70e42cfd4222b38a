// Trains an autoencoder, and writes a picture of held-out images beside their reconstructions.
//
// This is an ordinary single-device LibTorch program. Linking tutti::tutti gives it the device "tutti", on which it
// uses the whole machine, and gets the losses of "cpu".

#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/command_line.h"
#include "support/mnist.h"

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr int kReportEvery = 100;
constexpr const char* kUsage = R"(usage: autoencoder [DEVICE] [--data DIR] [--steps N] [--batch N] [--output PGM]
  DEVICE        tutti (the default), cpu, ...
  --data DIR    MNIST-format files, unpacked, to use instead of drawn rings)";

nn::Sequential train(const Tensor& images, torch::Device device, int steps, int batch) {
  const int64_t pixels = images[0].numel();
  // Braces, because the layers draw their weights in the order of evaluation, which parentheses leave open.
  nn::Sequential model{nn::Flatten(), nn::Linear(pixels, 512), nn::ReLU(),   nn::Linear(512, 32), nn::Linear(32, 512),
                       nn::ReLU(),    nn::Linear(512, pixels), nn::Sigmoid()};
  model->to(device);
  torch::optim::Adam optimizer(model->parameters(), torch::optim::AdamOptions(1e-3));

  const auto start = std::chrono::steady_clock::now();
  for (int step = 1; step <= steps; ++step) {
    const Tensor x = images.index_select(0, torch::randint(images.size(0), {batch}, torch::kLong)).to(device);
    const Tensor loss = torch::mse_loss(model->forward(x), x.flatten(1));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (step == 1 || step == steps || step % kReportEvery == 0) {
      const auto value = loss.item<double>();
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      std::printf("step %5d/%d  loss %.6f  %6.1f s\n", step, steps, value, elapsed.count());
      std::fflush(stdout);
    }
  }
  return model;
}

/// Elliptical rings, each with its own place, size and filling.
Tensor draw_images(int64_t count = 4096, int64_t side = 28) {
  const Tensor random = torch::rand({5, count, 1, 1});
  const Tensor x = random[0], y = random[1], width = random[2], height = random[3], filling = random[4];
  const Tensor axis = torch::linspace(-1, 1, side);
  const Tensor across = (axis - 0.6 * (x - 0.5)) / (0.25 + 0.4 * width);
  const Tensor down = (axis.unsqueeze(1) - 0.6 * (y - 0.5)) / (0.25 + 0.4 * height);
  const Tensor distance = torch::hypot(across, down) - 1;
  return torch::maximum(torch::exp(-20 * distance.square()), 0.7 * filling * (distance < 0));
}

/// The training images of an MNIST-format data set, from 0 to 1.
Tensor read_images(const std::filesystem::path& folder) {
  example::Images images = example::read_mnist(folder);
  return torch::from_blob(images.pixels.data(), {images.count, images.height, images.width}, torch::kByte) / 255;
}

/// One picture of up to 32 pairs of images, four pairs to a row.
Tensor side_by_side(const Tensor& left, const Tensor& right) {
  const Tensor pairs = torch::cat({left, right}, 2).slice(0, 0, 32);
  const Tensor framed = torch::constant_pad_nd(pairs, {2, 2, 2, 2, 0, (4 - pairs.size(0) % 4) % 4}, 0.5);
  return framed.unflatten(0, {-1, 4}).transpose(1, 2).flatten(2).flatten(0, 1);
}

/// In Netpbm's format for grey pictures.
void write_picture(const std::string& path, const Tensor& picture) {
  const Tensor bytes = (picture * 255).round().to(torch::kByte).contiguous();
  std::ofstream file(path, std::ios::binary);
  file << "P5 " << bytes.size(1) << ' ' << bytes.size(0) << " 255\n";
  file.write(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel());
  if (!file.flush()) throw std::runtime_error("cannot write " + path);
}

struct Options {
  std::string device = "tutti";
  std::string data;
  int steps = 1000;
  int batch = 256;
  std::string output = "autoencoder.pgm";
};

void run(const std::vector<std::string>& words) {
  Options options;
  example::parse(words, options.device,
                 {{"--data", &options.data},
                  {"--steps", &options.steps},
                  {"--batch", &options.batch},
                  {"--output", &options.output}});
  if (!std::filesystem::is_directory(std::filesystem::absolute(options.output).parent_path()))
    throw std::runtime_error("cannot write " + options.output + ": there is no such folder");
  if (options.output.ends_with(".png")) throw std::runtime_error("the picture is a PGM file, so do not call it .png");
  const torch::Device device(options.device);

  torch::manual_seed(0);
  const Tensor images = options.data.empty() ? draw_images() : read_images(options.data);
  const int64_t held_out = std::min<int64_t>(1024, images.size(0) / 2);
  std::printf("training on %s images, on %s\n", std::to_string(images.size(0) - held_out).c_str(),
              options.device.c_str());
  nn::Sequential model = train(images.slice(0, held_out), device, options.steps, options.batch);

  const torch::NoGradGuard no_grad;
  const Tensor originals = images.slice(0, 0, held_out);
  const Tensor rebuilt = model->forward(originals.to(device)).cpu().view_as(originals);
  std::printf("held-out loss %.6f\n", torch::mse_loss(rebuilt, originals).item<double>());
  write_picture(options.output, side_by_side(originals, rebuilt));
  std::printf("wrote %s\n", options.output.c_str());
}

}  // namespace

int main(int argc, char** argv) { return example::main_of(run, {argv + 1, argv + argc}, kUsage); }
