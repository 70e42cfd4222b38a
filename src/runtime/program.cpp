#include "runtime/program.h"

#include <map>

namespace tutti {

Program::Program(Plan planned, const Machine& machine)
    : plan(std::move(planned)),
      uses(plan.program.values.size()),
      input_of(owners_of(plan.program, plan.program.inputs, plan.input_layouts)) {
  const Graph& graph = plan.program;
  std::map<std::pair<int, int>, std::pair<int64_t, int>> largest;
  kernels.reserve(graph.nodes.size());
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    kernels.push_back(kernel_for(graph, node, machine));
    for (const ValueId input : node.inputs) ++uses[input];
    if (machine.shared_memory || plan.steps[n].sender == kHost) continue;
    // Of equals, the first, which is the soonest judged.
    auto& best = largest[{plan.steps[n].sender, node.device}];
    best = std::max(best, {graph.values[node.outputs.front()].bytes(), -n});
  }
  for (const ValueId output : graph.outputs) ++uses[output];
  for (const auto& [link, best] : largest) {
    if (best.first > 0) sampled.push_back(-best.second);
  }
}

}  // namespace tutti
