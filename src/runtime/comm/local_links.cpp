#include "runtime/comm/local_links.h"

#include <map>
#include <utility>

#include "ir/collective.h"

namespace tutti {

LocalLinks::LocalLinks(const Plan& plan, const Cluster& cluster) : outgoing(cluster.size()), incoming(cluster.size()) {
  const Graph& graph = plan.program;
  // With the node that sends it.
  std::map<std::pair<int, int>, std::pair<Sample, int>> largest;
  for (int n = 0; n < std::ssize(graph.nodes) && !cluster.shared_memory; ++n) {
    const Node& node = graph.nodes[n];
    if (!is_copy(node) || node.inputs.empty()) continue;
    const Type& type = graph.values[node.outputs.front()];
    const auto note = [&](size_t input, const Pulls::Copy& copy) {
      if (copy.from == kHost || input >= plan.steps[n].events.size()) return;
      const int send = plan.steps[n].events[input];
      readers[send].devices.push_back(node.device);
      const Sample sample{copy.from, node.device, n, copy.source * item_size(type.dtype),
                          copy.count * item_size(type.dtype)};
      // Of equals, the first, which is the soonest judged.
      auto& best = largest[{copy.from, node.device}];
      if (copy.from != node.device && sample.bytes > best.first.bytes) best = {sample, send};
    };
    if (node.op == OpKind::kTransfer) note(0, {plan.steps[n].sender, 0, 0, type.numel()});
    for (size_t i = 0; node.op == OpKind::kCollective && i < node.inputs.size(); ++i)
      note(i, body_of<Pulls>(node).copies[i]);
  }
  for (const auto& [link, best] : largest) {
    if (best.first.bytes == 0) continue;
    const int index = static_cast<int>(samples.size());
    samples.push_back(best.first);
    outgoing[link.first].push_back(index);
    incoming[link.second].push_back(index);
    readers[best.second].samples.push_back(index);
  }
}

}  // namespace tutti
