#include "distributed/wire/divider.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/collective.h"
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

/// One for each input of a transfer or a collective.
std::vector<Pulls::Copy> copies_in(const Plan& plan, int n) {
  const Node& node = plan.program.nodes[n];
  if (node.op == OpKind::kCollective) return body_of<Pulls>(node).copies;
  return {{plan.steps[n].sender, 0, 0, plan.program.values[node.outputs.front()].numel()}};
}

int place_in(const std::vector<int>& sorted, int value) {
  return static_cast<int>(std::ranges::lower_bound(sorted, value) - sorted.begin());
}

}  // namespace

Divider::Divider(const Plan& plan, const Cluster& cluster, const std::vector<bool>& is_loaded)
    : plan_(plan),
      cluster_(cluster),
      machines_(cluster.ranks()),
      consensuses_(consensuses_of(plan, cluster)),
      home_(plan.program.values.size()),
      is_loaded_(home_.size()),
      first_of_(plan.steps.size(), -1),
      values_(home_.size(), kNoValue),
      nodes_(plan.steps.size()) {
  auto input = plan.program.inputs.begin();
  for (const auto [owner, device] : plan.input_parts()) {
    is_loaded_[*input] = device == kHost && !is_loaded.empty() && is_loaded[owner];
    home_[*input++] = device;
  }
  const std::vector<int> producer = producers(plan.program);
  for (int n = 0; n < std::ssize(plan.steps); ++n) {
    const Node& node = plan.program.nodes[n];
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      home_[output] = node.device;
      is_loaded_[output] = node.device == kHost && is_loaded_[node.inputs.front()];
    }
    if (node.device == kHost && is_loaded_[node.outputs.front()]) continue;
    std::vector<int>& nodes = machines_[cluster.rank_of(node.device)].nodes;
    nodes.push_back(n);
    if (node.op != OpKind::kTransfer) continue;
    // The machine takes its own views of what it has loaded.
    for (int view = producer[node.inputs.front()]; view >= 0 && is_loaded_[node.inputs.front()];
         view = producer[plan.program.nodes[view].inputs.front()])
      nodes.push_back(view);
  }
  find_legs();
  std::set<int> taking_part{0};
  for (int rank = 0; rank < cluster.ranks(); ++rank) {
    std::vector<int>& nodes = machines_[rank].nodes;
    std::ranges::sort(nodes);
    nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
    if (!nodes.empty() || !machines_[rank].legs.empty()) taking_part.insert(rank);
  }
  for (const ValueId output : plan.program.outputs) taking_part.insert(cluster.rank_of(home_[output]));
  ranks_.assign(taking_part.begin(), taking_part.end());
}

bool Divider::is_elsewhere(ValueId value, int rank) const {
  return !is_loaded_[value] && cluster_.rank_of(home_[value]) != rank;
}

/// The nodes of one collective are those that read the same buffers.
void Divider::find_legs() {
  std::map<int, std::vector<int>> by_first;
  std::map<ValueId, int> first_reader;
  for (int n = 0; n < std::ssize(plan_.steps); ++n) {
    const Node& node = plan_.program.nodes[n];
    const auto crosses = [&](ValueId input) { return is_elsewhere(input, cluster_.rank_of(node.device)); };
    if (!is_copy(node) || std::ranges::none_of(node.inputs, crosses)) continue;
    first_of_[n] =
        node.op == OpKind::kTransfer ? n : first_reader.try_emplace(std::ranges::min(node.inputs), n).first->second;
    by_first[first_of_[n]].push_back(n);
  }
  std::map<std::pair<int, int>, int> tags;
  for (const auto& [first, nodes] : by_first) add_legs(nodes, tags);
}

Routes::Leg& Divider::leg_for(int first_node, int device) {
  Machine& machine = machines_[cluster_.rank_of(device)];
  const auto [leg, is_new] = machine.leg_of.try_emplace({first_node, device}, machine.legs.size());
  return is_new ? machine.legs.emplace_back(Routes::Leg{device, first_node}) : machine.legs[leg->second];
}

void Divider::add_legs(const std::vector<int>& nodes, std::map<std::pair<int, int>, int>& tags) {
  const Graph& program = plan_.program;
  std::vector<int> receivers(nodes.size());
  std::ranges::transform(nodes, receivers.begin(), [&](int n) { return program.nodes[n].device; });
  std::ranges::sort(receivers);
  std::set<int> senders;
  bool gathers = true;
  for (const int n : nodes) {
    const Node& node = program.nodes[n];
    const Type& result = program.values[node.outputs.front()];
    const int64_t item = item_size(result.dtype);
    leg_for(nodes.front(), node.device).node = n;
    auto input = node.inputs.begin();
    for (const Pulls::Copy& copy : copies_in(plan_, n)) {
      const ValueId source = *input++;
      senders.insert(copy.from);
      gathers = gathers && copy.count == program.values[source].numel() &&
                copy.count * std::ssize(nodes) == result.numel() &&
                copy.target == copy.count * place_in(receivers, copy.from);
      if (!cluster_.crosses(copy.from, node.device)) continue;
      const int tag = tags[std::minmax({cluster_.rank_of(copy.from), cluster_.rank_of(node.device)})]++;
      leg_for(nodes.front(), node.device)
          .messages.push_back({copy.from, false, copy.target * item, copy.count * item, tag});
      Routes::Leg& sending = leg_for(nodes.front(), copy.from);
      if (std::exchange(sending.source, source) == kNoValue)
        sending.sent = node.op == OpKind::kTransfer ? result : program.values[source];
      sending.messages.push_back({node.device, true, copy.source * item, copy.count * item, tag});
    }
  }
  if (!std::ranges::equal(senders, receivers)) return;
  for (const int device : receivers) {
    Routes::Leg& leg = leg_for(nodes.front(), device);
    leg.members = receivers;
    leg.gathers = gathers;
  }
}

ValueId Divider::own_value(ValueId value, Graph& own) {
  if (value == kNoValue) return value;
  if (values_[value] == kNoValue) {
    values_[value] = own.add_value(plan_.program.values[value]);
    taken_.push_back(value);
  }
  return values_[value];
}

void Divider::take_parts(int rank, MachinePlan& own, bool of_inputs) {
  Graph& program = own.plan.program;
  auto value = (of_inputs ? plan_.program.inputs : plan_.program.outputs).begin();
  for (const Sharding& whole : of_inputs ? plan_.input_shardings : plan_.output_shardings) {
    Sharding& sharding = (of_inputs ? own.plan.input_shardings : own.plan.output_shardings).emplace_back();
    sharding.axes[kOuter].shards.clear();
    for (int part = 0; std::cmp_less(part, whole.parts()); ++part, ++value) {
      if (is_elsewhere(*value, rank)) continue;
      sharding.axes[kOuter].shards.push_back({home_[*value]});
      (of_inputs ? program.inputs : program.outputs).push_back(own_value(*value, program));
      (of_inputs ? own.input_parts : own.output_parts).push_back(part);
    }
  }
}

void Divider::take_node(int n, int rank, MachinePlan& own) {
  Graph& program = own.plan.program;
  Node node = plan_.program.nodes[n];
  if (first_of_[n] >= 0 && node.op == OpKind::kCollective) {
    Pulls pulls = body_of<Pulls>(node);
    std::erase_if(pulls.copies, [&](const Pulls::Copy& copy) { return cluster_.rank_of(copy.from) != rank; });
    node.set("body", std::make_shared<const Pulls>(std::move(pulls)));
  } else if (first_of_[n] >= 0) {
    std::erase_if(node.args, [](const Arg& arg) { return std::holds_alternative<Operand>(arg.value); });
  }
  std::erase_if(node.inputs, [&](ValueId input) { return is_elsewhere(input, rank); });
  for (ValueId& input : node.inputs) input = own_value(input, program);
  for (ValueId& output : node.outputs) output = own_value(output, program);

  Step& step = own.plan.steps.emplace_back(plan_.steps[n]);
  std::erase_if(step.waits, [&](const Step::Wait& wait) { return cluster_.rank_of(wait.device) != rank; });
  for (Step::Reuse& reuse : step.reuses) reuse.root = own_value(reuse.root, program);
  std::set<int> released;
  for (const int other : std::exchange(step.events, {})) {
    const std::map<std::pair<int, int>, int>& leg_of = machines_[rank].leg_of;
    if (cluster_.rank_of(plan_.program.nodes[other].device) == rank) {
      step.events.push_back(nodes_[other]);
    } else if (const auto leg = leg_of.find({first_of_[other], node.device}); leg != leg_of.end() && !is_copy(node)) {
      released.insert(leg->second);
    }
  }
  for (const int leg : released) own.routes.releases.push_back({nodes_[n], leg});
  (node.device == kHost ? own.plan.host_nodes : own.plan.device_nodes[node.device]).push_back(nodes_[n]);
  program.nodes.push_back(std::move(node));
}

MachinePlan Divider::take(int rank) {
  Machine& machine = machines_[rank];
  for (int place = 0; place < std::ssize(machine.nodes); ++place) nodes_[machine.nodes[place]] = place;
  MachinePlan own;
  own.plan.config = plan_.config;
  own.plan.device_nodes.resize(cluster_.size());
  own.plan.unawaited.resize(cluster_.size());
  take_parts(rank, own, true);
  for (const int n : machine.nodes) take_node(n, rank, own);
  take_parts(rank, own, false);
  for (int device = 0; device < cluster_.size(); ++device) {
    if (cluster_.rank_of(device) != rank) continue;
    for (const int n : plan_.unawaited[device]) own.plan.unawaited[device].push_back(nodes_[n]);
  }

  own.routes.ranks = ranks_;
  own.routes.legs = std::move(machine.legs);
  for (Routes::Leg& leg : own.routes.legs) {
    leg.before = place_in(machine.nodes, leg.before);
    leg.source = own_value(leg.source, own.plan.program);
    if (leg.node >= 0) leg.node = nodes_[leg.node];
  }
  own.routes.consensuses = consensuses_;
  for (Routes::Consensus& consensus : own.routes.consensuses)
    consensus.first = place_in(machine.nodes, consensus.first);
  for (const ValueId value : std::exchange(taken_, {})) values_[value] = kNoValue;
  return own;
}

}  // namespace tutti
