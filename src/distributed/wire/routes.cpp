#include "distributed/wire/routes.h"

#include <algorithm>
#include <set>
#include <utility>

#include "rules/table.h"

namespace tutti {
namespace {

/// It can fail on its data, or by running out of memory.
bool is_risky(const Node& node) { return is_compute_bound(node.work) || may_fail_on_data(node); }

/// One before the first node that overwrites an input, and another once the last risky node is over, if that is later.
/// The commits have one of their own, once all else is over.
std::vector<Routes::Consensus> consensuses_of(const Plan& plan, const Cluster& cluster) {
  const std::vector<Node>& nodes = plan.program.nodes;
  const std::vector<int> input_of = plan.input_owners();
  const auto overwrites_input = [&](const Step::Reuse& reuse) {
    return reuse.operand >= 0 && input_of[reuse.root] >= 0;
  };
  const auto last_risky = std::find_if(nodes.rbegin(), nodes.rend(), is_risky).base() - nodes.begin() - 1;

  std::vector<Routes::Consensus> consensuses;
  std::vector<int> done(cluster.size());
  std::vector<int> counts(cluster.size());
  bool has_committed = false;
  for (int n = 0; n < std::ssize(nodes); ++n) {
    const int device = nodes[n].device;
    if (device == kHost) continue;
    const bool commits = nodes[n].op == OpKind::kCommit;
    if (commits || (!plan.steps[n].deferred && std::ranges::any_of(plan.steps[n].reuses, overwrites_input))) {
      if (commits && !std::exchange(has_committed, true)) consensuses.push_back({n, done});
      if (consensuses.empty() || (consensuses.back().first <= last_risky && n > last_risky))
        consensuses.push_back({n, counts});
      std::vector<int>& listeners = consensuses.back().listeners;
      if (std::ranges::count(listeners, cluster.rank_of(device)) == 0) listeners.push_back(cluster.rank_of(device));
    }
    ++done[device];
    if (is_risky(nodes[n])) counts[device] = done[device];
  }
  return consensuses;
}

}  // namespace

Routes::Routes(const Plan& plan, const Cluster& cluster, int rank)
    : ways(plan.program.nodes.size()), sends(plan.program.values.size()), consensuses(consensuses_of(plan, cluster)) {
  std::set<int> taking_part{0};
  for (int n = 0; n < std::ssize(ways); ++n) {
    const Node& node = plan.program.nodes[n];
    const int to = cluster.rank_of(node.device);
    const int from = node.op == OpKind::kTransfer ? cluster.rank_of(plan.steps[n].sender) : to;
    taking_part.insert({from, to});
    if (from == to || (from != rank && to != rank)) continue;
    ways[n] = to == rank ? Way::kIn : Way::kOut;
    messages.push_back(n);
    if (from == rank) sends[node.inputs.front()].push_back(n);
  }
  for (const Part& part : plan.output_parts()) taking_part.insert(cluster.rank_of(part.device));
  ranks.assign(taking_part.begin(), taking_part.end());
}

}  // namespace tutti
