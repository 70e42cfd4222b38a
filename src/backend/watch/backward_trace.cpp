#include "backend/watch/backward_trace.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backend/watch/measures.h"

namespace tutti {
namespace {

namespace autograd = torch::autograd;

autograd::Node* accumulator_of(const at::Tensor& parameter) {
  return autograd::impl::try_get_grad_accumulator(parameter).get();
}

std::vector<Peak> peaks_of(const autograd::variable_list& gradients) {
  std::vector<Peak> peaks;
  for (const at::Tensor& gradient : gradients) {
    if (is_measurable(gradient)) peaks.emplace_back(gradient);
  }
  return peaks;
}

bool all_zero(const std::vector<Peak>& peaks) {
  return std::ranges::all_of(peaks, [](const Peak& peak) { return peak.read() == 0; });
}

}  // namespace

struct BackwardTrace::Visit {
  Blockage place;
  std::vector<Peak> given;
  std::vector<Peak> passed_on;
};

class BackwardTrace::Hook : public autograd::FunctionPostHook {
 public:
  Hook(Blockage place, std::weak_ptr<std::vector<Visit>> visits)
      : place_(std::move(place)), visits_(std::move(visits)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& inputs) override {
    // A retained graph may run again.
    if (const auto visits = std::exchange(visits_, {}).lock()) {
      visits->push_back({place_, peaks_of(inputs), peaks_of(outputs)});
    }
    return outputs;
  }

 private:
  Blockage place_;
  std::weak_ptr<std::vector<Visit>> visits_;
};

bool BackwardTrace::reaches(const at::Tensor& parameter) {
  return autograd::get_current_graph_task_nodes_in_graph()->contains(accumulator_of(parameter));
}

BackwardTrace::BackwardTrace(c10::Device device, std::span<const NamedParameter> parameters)
    : visits_(std::make_shared<std::vector<Visit>>()) {
  struct Nearest {
    int distance;
    const std::string* parameter;
  };
  std::unordered_map<const autograd::Node*, Nearest> nearest;
  for (const auto& [name, tensor] : parameters) {
    if (const autograd::Node* accumulator = accumulator_of(*tensor)) nearest.emplace(accumulator, Nearest{0, &name});
  }

  const auto& graph = *autograd::get_current_graph_task_nodes_in_graph();
  std::vector<autograd::Node*> nodes(graph.begin(), graph.end());
  std::ranges::sort(nodes, {}, &autograd::Node::sequence_nr);
  for (autograd::Node* node : nodes) {
    std::optional<Nearest> best;
    for (const autograd::Edge& edge : node->next_edges()) {
      const auto before = nearest.find(edge.function.get());
      if (before != nearest.end() && (!best || before->second.distance < best->distance)) best = before->second;
    }
    if (!best) continue;
    nearest.emplace(node, Nearest{best->distance + 1, best->parameter});
    // Another device's nodes run on another thread, perhaps at this moment.
    if (node->device() == device) {
      node->add_post_hook(std::make_unique<Hook>(Blockage{node->name(), *best->parameter}, visits_));
    }
  }
}

std::vector<Blockage> BackwardTrace::read() const {
  std::vector<Blockage> blockages;
  for (const Visit& visit : *visits_) {
    if (!visit.passed_on.empty() && all_zero(visit.passed_on) && !all_zero(visit.given)) {
      blockages.push_back(visit.place);
    }
  }
  return blockages;
}

}  // namespace tutti
