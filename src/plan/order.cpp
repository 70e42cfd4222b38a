#include "plan/order.h"

#include <algorithm>
#include <utility>

#include "rules/table.h"

namespace tutti {

void order_nodes(Graph& program) {
  std::vector<bool> awaited(program.values.size());
  std::vector<bool> early(program.nodes.size());
  for (size_t n = program.nodes.size(); n-- > 0;) {
    const Node& node = program.nodes[n];
    const Rule* rule = find_rule(node.op);
    early[n] = (node.op == ops::kTake || (rule != nullptr && rule->view)) && awaited[node.outputs.front()];
    if (early[n] || node.op == ops::kTransfer) awaited[node.inputs.front()] = true;
  }

  const std::vector<std::vector<int>> users = consumers(program);
  std::vector<Node> ordered;
  const auto add_views_of = [&](std::vector<ValueId> values) {
    for (size_t next = 0; next < values.size(); ++next) {
      if (values[next] == kNoValue) continue;
      for (const int user : users[values[next]]) {
        if (!early[user]) continue;
        ordered.push_back(std::move(program.nodes[user]));
        values.push_back(ordered.back().outputs.front());
      }
    }
  };
  add_views_of(program.inputs);
  for (size_t n = 0; n < early.size(); ++n) {
    if (early[n]) continue;
    ordered.push_back(std::move(program.nodes[n]));
    add_views_of(ordered.back().outputs);
  }
  program.nodes = std::move(ordered);
}

void add_waits(Plan& plan, const std::vector<std::vector<int>>& after, int devices) {
  const std::vector<Node>& nodes = plan.program.nodes;
  const std::vector<int> producer = producers(plan.program);
  plan.streams.assign(devices, {});
  std::vector<int> count_after(nodes.size());
  // How many of each device's steps a device already knows to be done.
  std::vector<std::vector<int>> known(devices, std::vector<int>(devices));
  for (int n = 0; n < std::ssize(nodes); ++n) {
    const int device = nodes[n].device;
    const auto wait_for = [&](int other) {
      if (other < 0 || nodes[other].device == device) return;
      int& count = known[device][nodes[other].device];
      if (count >= count_after[other]) return;
      count = count_after[other];
      plan.steps[other].awaited = true;
      plan.steps[n].waits.push_back({nodes[other].device, count});
    };
    for (const ValueId input : nodes[n].inputs) wait_for(producer[input]);
    std::ranges::for_each(after[n], wait_for);
    plan.streams[device].push_back(n);
    count_after[n] = static_cast<int>(plan.streams[device].size());
  }
}

}  // namespace tutti
