#include "plan/fuse.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <utility>

#include "rules/table.h"

namespace tutti {
namespace {

/// Bounds a formula's terms and inputs together, so that its tiles stay in the first-level cache.
constexpr size_t kMaxGroupSize = 64;

bool only_views(const Node& node) {
  const Rule* rule = find_rule(node.op);
  return rule != nullptr ? rule->view : node.op == ops::kTake || node.op == ops::kTransfer || node.op == ops::kJoin;
}

/// Groups nodes in one sweep. A group runs where its last member stood, so it may grow only until a node outside it
/// reads one of its results. Nor is it put off past other large work, since it keeps its operands alive until it runs:
/// accumulated gradients would all be in memory at once.
class Groups {
 public:
  Groups(const Graph& program, const std::vector<std::optional<Fusion>>& fusions) : leader_(program.nodes.size()) {
    std::iota(leader_.begin(), leader_.end(), 0);
    std::vector<size_t> size(leader_.size());
    std::vector<bool> open(leader_.size());
    // The bytes that other nodes have made on each device, and on its device before each node.
    std::unordered_map<int, int64_t> made;
    std::vector<int64_t> made_before(leader_.size());
    const std::vector<int> producer = producers(program);
    for (int n = 0; n < std::ssize(leader_); ++n) {
      const Node& node = program.nodes[n];
      made_before[n] = made[node.device];
      if (const auto& fusion = fusions[n]) {
        open[n] = true;
        size[n] = fusion->formula.terms.size() + fusion->sources.size();
      } else if (!only_views(node)) {
        for (const ValueId output : node.outputs)
          made[node.device] += output == kNoValue ? 0 : program.values[output].bytes();
      }
      for (const ValueId input : node.inputs) {
        const int other = producer[input] < 0 ? n : last_of(producer[input]);
        if (other == n || !open[other]) continue;
        const Type& theirs = program.values[input];
        open[other] = false;
        if (open[n] && made_before[n] - made_before[other] < theirs.bytes() &&
            program.nodes[other].device == node.device && size[other] + size[n] <= kMaxGroupSize &&
            theirs.shape == program.values[node.outputs.front()].shape &&
            theirs.order == program.values[node.outputs.front()].order) {
          leader_[other] = n;
          size[n] += size[other];
        }
      }
    }
  }

  int last_of(int node) {
    while (leader_[node] != node) node = leader_[node] = leader_[leader_[node]];
    return node;
  }

 private:
  std::vector<int> leader_;
};

/// Builds one node from the formulas of a group's members.
class Merger {
 public:
  void add(const Node& member, const Fusion& fusion, bool stored) {
    std::vector<int> ids;
    ids.reserve(fusion.sources.size() + fusion.formula.terms.size());
    for (const Fusion::Source& source : fusion.sources) ids.push_back(id_of(member, source));
    for (Term term : fusion.formula.terms) {
      for (int& operand : term.operands) operand = ids[operand];
      merged_.formula.terms.push_back(term);
      ids.push_back(-static_cast<int>(merged_.formula.terms.size()));
    }
    const int result = ids[fusion.formula.outputs.front()];
    ids_.emplace(member.outputs.front(), result);
    node_.device = member.device;
    if (!stored) return;
    merged_.formula.outputs.push_back(result);
    node_.outputs.push_back(member.outputs.front());
  }

  Node finish() && {
    number_terms(merged_);
    node_.set("body", std::move(merged_));
    return std::move(node_);
  }

 private:
  int id_of(const Node& member, const Fusion::Source& source) {
    const int next = static_cast<int>(merged_.sources.size());
    const auto* operand = std::get_if<Operand>(&source);
    if (operand == nullptr) {
      merged_.sources.push_back(source);
      return next;
    }
    const ValueId value = member.inputs[operand->index];
    const auto [entry, is_new] = ids_.emplace(value, next);
    if (is_new) {
      merged_.sources.emplace_back(Operand{static_cast<int>(node_.inputs.size())});
      node_.inputs.push_back(value);
    }
    return entry->second;
  }

  Node node_{ops::kFused};
  Fusion merged_;
  std::unordered_map<ValueId, int> ids_;
};

}  // namespace

void fuse(Graph& program) {
  std::vector<std::optional<Fusion>> fusions;
  fusions.reserve(program.nodes.size());
  for (const Node& node : program.nodes) fusions.push_back(fusion_of(program, node));
  Groups groups(program, fusions);

  std::vector<bool> stored(program.values.size());
  for (const ValueId output : program.outputs) stored[output] = true;
  const std::vector<int> producer = producers(program);
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    for (const ValueId input : program.nodes[n].inputs) {
      if (producer[input] >= 0 && groups.last_of(producer[input]) != groups.last_of(n)) stored[input] = true;
    }
  }

  std::vector<Node> nodes;
  std::unordered_map<int, Merger> unfinished;
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    Node& node = program.nodes[n];
    const auto& fusion = fusions[n];
    if (!fusion) {
      nodes.push_back(std::move(node));
      continue;
    }
    const int last = groups.last_of(n);
    unfinished[last].add(node, *fusion, stored[node.outputs.front()]);
    if (last == n) nodes.push_back(std::move(unfinished.extract(last).mapped()).finish());
  }
  program.nodes = std::move(nodes);
}

}  // namespace tutti
