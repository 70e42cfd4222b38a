#include <torch/torch.h>
#include <tutti/tutti.h>

#include <iostream>

int main() {
  torch::nn::Linear encoder(64, 16);
  torch::nn::Linear decoder(16, 64);
  torch::nn::Sequential model({{"encoder", encoder}, {"relu", torch::nn::ReLU()}, {"decoder", decoder}});
  model->to(tutti::device());
  tutti::place(encoder, 0);  // optional, and so is the next line
  tutti::place(decoder, 1);
  tutti::watch(model);

  torch::optim::Adam adam(model->parameters(), 1e-2);
  for (int step = 0; step <= 100; ++step) {
    const torch::Tensor x = torch::rand({256, 64}).to(tutti::device());
    const torch::Tensor loss = torch::mse_loss(model->forward(x), x);
    adam.zero_grad();
    loss.backward();
    adam.step();
    if (step % 50 == 0) std::cout << "loss " << loss.item<double>() << '\n';
  }
  std::cout << tutti::explain();
  tutti::report("report.html", model);
  tutti::trace("trace.json", model);
}
