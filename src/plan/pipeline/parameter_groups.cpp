#include "plan/pipeline/parameter_groups.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace tutti {
namespace {

/// Where collectives are expanded into transfers, a smaller shard costs more in messages and kernels than it saves.
/// That holds for this many replicas. Among more, each shard is more messages still, and has to be larger.
constexpr double kLeastShardBytes = 1 << 20;
constexpr double kFewReplicas = 8;

}  // namespace

ParameterGroups::ParameterGroups(const Problem& problem, const Analysis& analysis, const Splits& splits,
                                 const DeviceMap& map, const Stages& rows)
    : problem_(problem),
      analysis_(analysis),
      splits_(splits),
      map_(map),
      rows_(rows),
      parent_(analysis.graph.nodes.size()),
      first_member_(analysis.graph.values.size(), -1) {
  std::iota(parent_.begin(), parent_.end(), 0);
  join_members();
  find_lasting_values();
  choose_owners();
}

const ParameterGroup* ParameterGroups::of(int node) const {
  const auto found = is_rest(node) ? groups_.find(root_of(node)) : groups_.end();
  return found == groups_.end() ? nullptr : &found->second;
}

int ParameterGroups::root_of(int member) const {
  while (parent_[member] != member) member = parent_[member] = parent_[parent_[member]];
  return member;
}

void ParameterGroups::join_members() {
  const Graph& graph = analysis_.graph;
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    if (!is_rest(n) || rows_[map_.ops[n].stage].size() == 1) continue;
    const Node& node = graph.nodes[n];
    const auto for_each_value = [&](auto action) {
      std::ranges::for_each(node.inputs, action);
      for (const ValueId output : node.outputs) {
        if (output != kNoValue) action(output);
      }
    };
    int64_t size = 0;
    for_each_value([&](ValueId v) {
      // Moments are merged where the statistics that come from them are finished.
      if (problem_.cluster.shared_memory || !analysis_.holds_moments(v)) size = std::max(size, graph.values[v].numel());
    });
    for_each_value([&](ValueId v) {
      const ValueId base = analysis_.base[v];
      if (graph.values[base].numel() != size) return;
      int& first = first_member_[base];
      if (first < 0) first = n;
      if (map_.ops[first].stage == map_.ops[n].stage) parent_[root_of(n)] = root_of(first);
    });
  }
}

void ParameterGroups::find_lasting_values() {
  const Graph& graph = analysis_.graph;
  const auto note = [&](ValueId value) -> ParameterGroup* {
    const int member = first_member_[analysis_.base[value]];
    if (member < 0) return nullptr;
    ParameterGroup& group = groups_[root_of(member)];
    group.bytes = static_cast<double>(graph.values[value].bytes());
    return &group;
  };
  std::ranges::for_each(graph.outputs, note);
  for (size_t i = 0; i < graph.inputs.size() && !map_.config.moves_inputs; ++i) {
    const int member = first_member_[graph.inputs[i]];
    if (member < 0 || problem_.inputs[i].sharding.on_host()) continue;
    Placement home = on_mesh(problem_.inputs[i].sharding, map_.config.inner_width).axes[kOuter];
    const auto within = [&](const Shard& shard) {
      return std::ranges::binary_search(rows_[map_.ops[member].stage], shard.device);
    };
    if ((home.kind == Placement::Kind::kShard || home.shards.size() == 1) && std::ranges::all_of(home.shards, within))
      note(graph.inputs[i])->home = std::move(home);
  }
}

size_t ParameterGroups::owners_wanted(int root, double of_stage) const {
  if (!splits_.splits[root]) return 1;
  const size_t replicas = rows_[map_.ops[root].stage].size();
  const auto all = static_cast<double>(replicas);
  const bool is_eager = problem_.cluster.shared_memory || problem_.strategy != Strategy::kAuto ||
                        map_.config.memory.reshards_after_forward();
  if (problem_.cluster.has_collectives() || (is_eager && all <= kFewReplicas)) return replicas;
  const double bytes = groups_.at(root).bytes;
  const double least = kLeastShardBytes * std::max(1.0, all * all / (kFewReplicas * kFewReplicas));
  // No owner gets more than half of its fair part of the stage's state from one group.
  return static_cast<size_t>(std::clamp(std::max(bytes / least, 2 * all * bytes / std::max(of_stage, 1.0)), 1.0, all));
}

/// Each stays where it is, or else goes to the emptiest rows of its stage.
void ParameterGroups::choose_owners() {
  std::vector<double> total(rows_.size());
  for (const auto& [root, group] : groups_) total[map_.ops[root].stage] += group.bytes;
  std::vector<double> load(problem_.cluster.size());
  for (const bool at_home : {true, false}) {
    for (auto& [root, group] : groups_) {
      const int stage = map_.ops[root].stage;
      const size_t count = owners_wanted(root, total[stage]);
      // What is whole, though it should be sharded, doesn't stay.
      const bool stays = group.home && (group.home->shards.size() > 1 || count == 1);
      if (stays != at_home) continue;
      if (stays) {
        std::set<int> homes;
        for (const Shard& shard : group.home->shards) homes.insert(shard.device);
        group.owners.assign(homes.begin(), homes.end());
      } else {
        group.owners = rows_[stage];
        if (count < group.owners.size())
          std::ranges::stable_sort(group.owners, {},
                                   [&](int row) { return load[row] / map_.proportions[kOuter][row]; });
        group.owners.resize(count);
        std::ranges::sort(group.owners);
      }
      for (const int row : group.owners) load[row] += group.bytes / static_cast<double>(group.owners.size());
    }
  }
}

}  // namespace tutti
