#include "plan/optimize/fuse.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <unordered_map>
#include <utility>

#include "plan/optimize/chains.h"
#include "rules/table.h"

namespace tutti {
namespace {

/// Bounds a formula's terms and inputs together, so that its tiles stay in the first-level cache.
constexpr size_t kMaxGroupSize = 64;

/// Groups nodes in one sweep. A group runs where its last member stood, so it may grow only until a node outside it
/// reads one of its results. Nor is it put off past other large work, since it keeps its operands alive until it runs:
/// accumulated gradients would all be in memory at once.
class Groups {
 public:
  /// `size` is 0 for a node that stands alone.
  Groups(const Graph& program, std::vector<size_t> size) : leader_(program.nodes.size()) {
    std::iota(leader_.begin(), leader_.end(), 0);
    std::vector<bool> open(leader_.size());
    // The bytes that other nodes have made on each device, and on its device before each node.
    std::unordered_map<int, int64_t> made;
    std::vector<int64_t> made_before(leader_.size());
    const std::vector<int> producer = producers(program);
    for (int n = 0; n < std::ssize(leader_); ++n) {
      const Node& node = program.nodes[n];
      made_before[n] = made[node.device];
      open[n] = size[n] > 0;
      if (!open[n] && node.work != Work::kNone) {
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
    node_.origin = member.origin;
    node_.device = member.device;
    if (!stored) return;
    merged_.formula.outputs.push_back(result);
    node_.outputs.push_back(member.outputs.front());
  }

  Node finish(const Graph& program) && {
    node_.work = Work::kMemoryBound;
    node_.flops =
        static_cast<double>(std::ssize(merged_.formula.terms) * program.values[node_.outputs.front()].numel());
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

  Node node_{OpKind::kFused};
  Fusion merged_;
  std::unordered_map<ValueId, int> ids_;
};

}  // namespace

void fuse(Graph& program, const Cluster& cluster) {
  std::unordered_map<int, Fusion> fusions;
  std::vector<size_t> sizes(program.nodes.size());
  for (int n = 0; n < std::ssize(sizes); ++n) {
    const Node& node = program.nodes[n];
    if (node.work == Work::kNone || is_compute_bound(node.work)) continue;
    const Cluster::Device& device = cluster.devices[node.device];
    if (device.accelerator) {
      if (!device.generates_kernels() && can_chain(program, node)) sizes[n] = 1;
    } else if (auto fusion = device.has_own_cpu_kernels() ? fusion_of(program, node) : std::nullopt) {
      sizes[n] = fusion->formula.terms.size() + fusion->sources.size();
      fusions.emplace(n, std::move(*fusion));
    }
  }
  Groups groups(program, sizes);

  std::vector<bool> stored(program.values.size());
  for (const ValueId output : program.outputs) stored[output] = true;
  const std::vector<int> producer = producers(program);
  for (int n = 0; n < std::ssize(program.nodes); ++n) {
    for (const ValueId input : program.nodes[n].inputs) {
      if (producer[input] >= 0 && groups.last_of(producer[input]) != groups.last_of(n)) stored[input] = true;
    }
  }

  std::unordered_map<int, Merger> formulas;
  std::unordered_map<int, std::vector<Node>> chains;
  for (int n = 0; n < std::ssize(sizes); ++n) {
    if (sizes[n] == 0) continue;
    Node node = std::exchange(program.nodes[n], {});
    const int last = groups.last_of(n);
    if (const auto fusion = fusions.find(n); fusion != fusions.end()) {
      formulas[last].add(node, fusion->second, stored[node.outputs.front()]);
      if (last == n) program.nodes[n] = std::move(formulas.extract(last).mapped()).finish(program);
    } else {
      chains[last].push_back(std::move(node));
      if (last == n) program.nodes[n] = chain_of(chains.extract(last).mapped(), stored);
    }
  }
  std::erase_if(program.nodes, [](const Node& node) { return node.op.name().empty(); });
}

}  // namespace tutti
