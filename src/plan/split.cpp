#include "plan/split.h"

#include <algorithm>
#include <set>

namespace tutti {
namespace {

// Costs are in units of one floating-point operation.
constexpr double kByteCost = 2;
/// What it takes to wake a second device and hear back from it.
constexpr double kWorthSplitting = 2e6;
constexpr int64_t kWorthSharding = 4096;
/// A region that cuts one parameter may be a batch that requires its gradient, but more likely is not.
constexpr double kParameterDiscount = 0.25;

struct Worth {
  /// The time that splitting a region saves, less the cost of the data that it makes move.
  double saved = 0;
  /// The cost of combining its partial results.
  double combining = 0;
  int parameters = 0;
  bool computes = false;
  bool heavy = false;

  bool may_be_batch() const { return computes && (parameters == 0 || (parameters == 1 && heavy)); }
};

class Splitter {
 public:
  Splitter(const Problem& problem, const Analysis& analysis)
      : problem_(problem),
        analysis_(analysis),
        graph_(problem.graph),
        input_(graph_.values.size()),
        spreader_(analysis) {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) input_[graph_.inputs[i]] = &problem.inputs[i];
  }

  std::vector<Candidate> rank() {
    std::set<std::pair<ValueId, Cut>> seen;
    std::vector<std::pair<double, Candidate>> ranked;
    const auto consider = [&](const Candidate& candidate) {
      const Seed seed = seed_of(candidate);
      if (seed.cut.size < 2 || seen.contains({seed.value, seed.cut})) return;
      const Region region = spreader_.spread(seed, true);
      for (const Seed& member : region.values) seen.emplace(member.value, member.cut);
      const Worth worth = worth_of(region);
      if (!worth.may_be_batch()) return;
      ranked.emplace_back(worth.saved * (worth.parameters > 0 && worth.saved > 0 ? kParameterDiscount : 1), candidate);
    };
    for (const ValueId input : graph_.inputs) {
      if (in_pieces(input)) consider({input, -1});
    }
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      for (int dim = 0; dim < graph_.values[value].rank(); ++dim) consider({value, dim});
    }
    std::ranges::stable_sort(ranked, std::greater<>(), &std::pair<double, Candidate>::first);
    std::vector<Candidate> candidates;
    candidates.reserve(ranked.size());
    for (const auto& entry : ranked) candidates.push_back(entry.second);
    return candidates;
  }

  /// Later candidates get only what earlier ones left, such as a second model with its own batch.
  bool split_batches(const std::vector<Candidate>& candidates) {
    bool any = false;
    for (const Candidate& candidate : candidates) {
      const Region region = spreader_.spread(seed_of(candidate), true);
      const Worth worth = worth_of(region);
      if (!worth.may_be_batch() || (!forced() && worth.saved - worth.combining < kWorthSplitting)) continue;
      spreader_.commit(region);
      any = true;
    }
    return any;
  }

  /// State that is in pieces stays so. Other elementwise work is cut along its outermost dimension, which keeps a
  /// shard contiguous.
  void shard_the_rest() {
    for (const ValueId input : graph_.inputs) {
      if (in_pieces(input)) spreader_.commit(spreader_.spread(seed_of({input, -1}), false));
    }
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      const auto& signature = analysis_.signatures[node];
      if (spreader_.axes()[node] || !signature || signature->heavy || analysis_.is_view[node]) continue;
      if (const auto seed = shard_of(graph_.nodes[node], *signature)) spreader_.commit(spreader_.spread(*seed, false));
    }
  }

  const Axes& axes() const { return spreader_.axes(); }

 private:
  bool forced() const { return problem_.strategy == Strategy::kData; }

  bool in_pieces(ValueId value) const {
    return input_[value] != nullptr && input_[value]->layout.kind == Layout::Kind::kPieces;
  }

  Seed seed_of(const Candidate& candidate) const {
    if (candidate.dim < 0) return {candidate.value, input_[candidate.value]->layout.cut};
    return {candidate.value, {.dim = candidate.dim, .size = graph_.values[candidate.value].shape[candidate.dim]}};
  }

  double cost_of(ValueId value) const { return kByteCost * static_cast<double>(graph_.values[value].bytes()); }

  /// `region` is the last one that was spread.
  Worth worth_of(const Region& region) const {
    const auto ways = static_cast<double>(std::min<int64_t>(region.values.front().cut.size, problem_.devices));
    Worth worth;
    for (const auto& [index, axis] : region.nodes) {
      if (analysis_.is_view[index]) continue;
      const Signature& signature = *analysis_.signatures[index];
      const Node& node = graph_.nodes[index];
      double work = signature.flops;
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] == kNoValue) continue;
        (signature.cut_of(signature.results[i].dims, axis) ? work : worth.combining) += cost_of(node.outputs[i]);
      }
      worth.saved += work * (1 - 1 / ways);
      worth.computes = true;
      worth.heavy = worth.heavy || signature.heavy;
    }
    for (const auto& [value, cut] : region.values) {
      const auto follows = [&, v = value](int user) { return spreader_.follows(user, v); };
      const bool is_input = input_[value] != nullptr;
      if (is_input && input_[value]->parameter) {
        ++worth.parameters;
      } else if (is_input ? in_pieces(value) && input_[value]->layout.cut != cut
                          : !std::ranges::all_of(analysis_.users[value], follows)) {
        worth.saved -= cost_of(value) * (1 - 1 / ways);
      }
    }
    return worth;
  }

  std::optional<Seed> shard_of(const Node& node, const Signature& signature) const {
    // A reduction is as large as its operand, and the others as their result.
    ValueId value = node.outputs.front();
    const Dims* dims = &signature.results.front().dims;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (value != kNoValue && graph_.values[node.inputs[i]].numel() <= graph_.values[value].numel()) continue;
      value = node.inputs[i];
      dims = &signature.operands[i];
    }
    const Type& type = graph_.values[value];
    if (!forced() && type.numel() < kWorthSharding) return std::nullopt;

    std::optional<Seed> best;
    for (int place = 0; place < type.rank() && (!best || best->cut.size < problem_.devices); ++place) {
      const Seed seed = seed_of({value, type.order.empty() ? place : static_cast<int>(type.order[place])});
      if (seed.cut.size > (best ? best->cut.size : 1) && signature.axis_of(*dims, seed.cut)) best = seed;
    }
    return best;
  }

  const Problem& problem_;
  const Analysis& analysis_;
  const Graph& graph_;
  std::vector<const Problem::Input*> input_;
  Propagator spreader_;
};

}  // namespace

std::vector<Candidate> rank_candidates(const Problem& problem, const Analysis& analysis) {
  return Splitter(problem, analysis).rank();
}

Splits choose_splits(const Problem& problem, const Analysis& analysis, const std::vector<Candidate>& candidates) {
  Splitter splitter(problem, analysis);
  const bool splits_batch = splitter.split_batches(candidates);
  splitter.shard_the_rest();
  return {splitter.axes(), splits_batch};
}

}  // namespace tutti
