// Trains on the devices of several machines. Start it on each, with the variables that torchrun sets:
//
//   torchrun --no-python --nnodes 2 --node-rank 0 --master-addr alpha --master-port 29500 build/examples/machines
//
// With the argument `cpu` it trains alone on that, to compare with.
#include <torch/torch.h>
#include <tutti/machines.h>
#include <tutti/tutti.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace {

std::string variable(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  if (value == nullptr) throw std::runtime_error(name + " is not set. Start this program with torchrun --no-python.");
  return value;
}

/// Returns this machine's rank.
int join() {
  const int rank = std::stoi(variable("RANK"));
  const int size = std::stoi(variable("WORLD_SIZE"));
  // torchrun may serve the store itself.
  const char* const agent = std::getenv("TORCHELASTIC_USE_AGENT_STORE");
  c10d::TCPStoreOptions address;
  address.port = std::stoi(variable("MASTER_PORT"));
  address.isServer = rank == 0 && (agent == nullptr || std::string(agent) != "True");
  const auto store = c10::make_intrusive<c10d::TCPStore>(variable("MASTER_ADDR"), address);

  const auto options = c10d::ProcessGroupGloo::Options::create();
  const char* const network = std::getenv("GLOO_SOCKET_IFNAME");
  options->devices = {network != nullptr ? c10d::ProcessGroupGloo::createDeviceForInterface(network)
                                         : c10d::ProcessGroupGloo::createDefaultDevice()};
  tutti::join_machines(store, c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options));
  return rank;
}

void train(torch::Device device) {
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(512, 1024), torch::nn::Tanh(), torch::nn::Linear(1024, 512));
  model->to(device);
  torch::optim::Adam adam(model->parameters());
  for (int step = 1; step <= 20; ++step) {
    const torch::Tensor x = torch::rand({512, 512}).to(device);
    const torch::Tensor loss = torch::mse_loss(model->forward(x), x);
    adam.zero_grad();
    loss.backward();
    adam.step();
    if (step % 5 == 0) std::cout << "loss " << loss.item<double>() << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count > 1 && std::string(arguments[1]) == "cpu") {
    train(torch::kCPU);
    return 0;
  }
  if (join() != 0) return tutti::serve();
  train(tutti::device());
  for (const tutti::DeviceStats& device : tutti::stats().devices)
    std::cout << device.name << ' ' << device.flops << '\n';
  tutti::dismiss_machines(0);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
