#include "plan/propagate/split.h"

#include <algorithm>
#include <functional>
#include <set>

namespace tutti {
namespace {

// Costs are in units of one floating-point operation. They only rank regions: the simulator judges the plans.
constexpr double kByteCost = 2;
/// What it takes to wake a second device and hear back from it.
constexpr double kWorkWorthSplitting = 2e6;
constexpr int64_t kWorthSharding = 4096;
/// Statistics of a batch that are smaller than this are not sharded among accelerators.
constexpr int64_t kLeastShardedStatistics = 1 << 16;
/// A region that shards one parameter may be a batch that requires its gradient, but more likely is not.
constexpr double kParameterDiscount = 0.25;
/// Of the work of an op with a halo, about this share is done twice.
constexpr double kUnevenShare = 0.05;
/// This many of the best batches are ranked again for a mesh with two axes.
constexpr size_t kBatchesRankedAgain = 4;

struct Worth {
  double work = 0;
  /// The time that splitting a region saves, less `resharding`.
  double saved = 0;
  /// The cost of the values that some reader takes sharded otherwise.
  double resharding = 0;
  /// The cost of reducing its partial results.
  double reducing = 0;
  /// The cost of the computed operands that each of its shards needs whole.
  double gathering = 0;
  /// The cost of the parameters that it shards.
  double weights = 0;
  int parameters = 0;
  bool is_compute_bound = false;

  bool may_be_batch() const { return work > 0 && (parameters == 0 || (parameters == 1 && is_compute_bound)); }
  double as_batch() const { return saved * (parameters > 0 && saved > 0 ? kParameterDiscount : 1); }
  /// By fraction and not by sum, or the features that run through all residual layers would come before each pair of
  /// layers that needs nothing gathered between them.
  double as_weights() const { return work > 0 ? (saved - reducing - gathering) / work : 0; }
  bool shards_weights() const { return is_compute_bound && parameters > 0; }
  /// A split of the batch would gather its weights and reduce their gradients.
  bool moves_less_than_batch() const { return reducing + gathering + resharding < 2 * weights; }
};

using Ranking = std::vector<std::pair<double, SplitCandidate>>;

std::vector<SplitCandidate> best_first(Ranking ranking) {
  std::ranges::stable_sort(ranking, std::greater<>(), &Ranking::value_type::first);
  std::vector<SplitCandidate> candidates;
  candidates.reserve(ranking.size());
  for (const auto& entry : ranking) candidates.push_back(entry.second);
  return candidates;
}

/// Works along one axis of the mesh.
class Splitter {
 public:
  Splitter(const Problem& problem, const Analysis& analysis, const ParallelConfig& config, int axis)
      : problem_(problem),
        analysis_(analysis),
        graph_(analysis.graph),
        config_(config),
        axis_(axis),
        // One device splits only to save memory, into as many shards as it takes.
        devices_(axis == kInner ? config.inner_width : std::max(problem.cluster.size() / config.inner_width, 2)),
        input_(graph_.values.size()),
        propagator_(analysis, devices_),
        roles_(graph_.nodes.size()) {
    for (size_t i = 0; i < graph_.inputs.size(); ++i) input_[graph_.inputs[i]] = &problem.inputs[i];
  }

  void avoid(const Splitter& other) { propagator_.avoid(other.propagator_.splits()); }

  SplitCandidates rank() {
    std::vector<std::vector<ShardDim>> seen(graph_.values.size());
    Ranking batches;
    Ranking weights;
    const auto consider = [&](const SplitCandidate& candidate) {
      const Seed seed = seed_of(candidate);
      if (seed.shard_dim.size < 2 || std::ranges::count(seen[seed.value], seed.shard_dim) > 0) return;
      const Region region = propagator_.spread(seed, Reach::kAll);
      for (const Seed& member : region.values) seen[member.value].push_back(member.shard_dim);
      const Worth worth = worth_of(region);
      if (worth.may_be_batch()) batches.emplace_back(worth.as_batch(), candidate);
      if (worth.shards_weights()) weights.emplace_back(worth.as_weights(), candidate);
    };
    for (const ValueId input : graph_.inputs) {
      for (const int axis : kMeshAxes) {
        if (input_[input]->sharding.axes[axis].kind == Placement::Kind::kShard) consider({input, -1 - axis});
      }
    }
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      for (int dim = 0; dim < graph_.values[value].rank(); ++dim) consider({value, dim});
    }
    return {best_first(std::move(batches)), best_first(std::move(weights))};
  }

  /// The ranking is for the whole pool, and a shorter axis gains as much from a short dimension as from a long one.
  std::vector<SplitCandidate> ranked_again(std::vector<SplitCandidate> candidates, size_t count,
                                           double (Worth::*score)() const) {
    Ranking best;
    for (const SplitCandidate& candidate : std::span(candidates).first(std::min(candidates.size(), count)))
      best.emplace_back((worth_of(propagator_.spread(seed_of(candidate), Reach::kAll)).*score)(), candidate);
    std::ranges::copy(best_first(std::move(best)), candidates.begin());
    return candidates;
  }

  /// Later candidates get only what earlier ones left, such as a second model with its own batch.
  void split_batches(const std::vector<SplitCandidate>& candidates) {
    bool any_compute_bound = false;
    for (const SplitCandidate& candidate : candidates) {
      const Region region = propagator_.spread(seed_of(candidate), Reach::kAll);
      const Worth worth = worth_of(region);
      // The best is always taken: it is for the search to say whether splitting pays at all.
      const bool minor =
          any_ && !forced() && worth.saved - worth.reducing < kWorkWorthSplitting &&
          std::ranges::none_of(region.values, std::bind_front(&Splitter::is_oversized_input, this), &Seed::value);
      if (!worth.may_be_batch() || minor) continue;
      commit(striped(region).value_or(region),
             worth.is_compute_bound || !any_compute_bound ? Role::kBatch : Role::kRest);
      any_compute_bound = any_compute_bound || worth.is_compute_bound;
    }
  }

  void split_weights(const std::vector<SplitCandidate>& candidates) {
    for (const SplitCandidate& candidate : candidates) {
      const Region region = propagator_.spread(seed_of(candidate), Reach::kAll);
      if (worth_of(region).shards_weights()) commit(region, Role::kWeights);
    }
    split_other_matmuls(Role::kWeights);
  }

  /// These are hemmed in by other regions, or have no weight.
  void split_other_matmuls(Role role, Work least = Work::kMatmul) {
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (propagator_.splits()[node] || analysis_.work(node) < least) continue;
      if (const auto seed = shard_of(node)) commit(propagator_.spread(*seed, Reach::kAll), role);
    }
  }

  /// What lies between the regions of weights is split by position, as Megatron's sequence parallelism does. Its shards
  /// are contiguous, and a norm needs nothing from the others.
  void split_positions(const Splitter& outer) {
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (propagator_.splits()[node] || analysis_.is_view[node] || outer.roles_[node] != Role::kBatch) continue;
      const std::optional<Seed> seed = shard_of(node);
      if (seed && input_[analysis_.base[seed->value]] == nullptr)
        commit(propagator_.spread(*seed, Reach::kWithoutTables), Role::kRest);
    }
  }

  void split_either(const SplitCandidates& candidates) {
    Splitter by_batch(problem_, analysis_, config_, axis_);
    by_batch.split_batches(candidates.batches);
    for (const SplitCandidate& candidate : candidates.weights) {
      const Region region = propagator_.spread(seed_of(candidate), Reach::kAll);
      const Worth worth = worth_of(region);
      if (worth.shards_weights() && worth.moves_less_than_batch()) commit(region, Role::kWeights);
    }
    Region others;
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (propagator_.splits()[node] || by_batch.roles_[node] != Role::kBatch) continue;
      others.nodes.emplace_back(node, *by_batch.propagator_.splits()[node]);
    }
    commit(others, Role::kBatch);
    split_weights(candidates.weights);
  }

  /// State that is sharded stays so. Other elementwise work is split along its outermost dimension, which keeps a shard
  /// contiguous.
  void shard_the_rest() {
    std::vector<bool> stays_whole(graph_.nodes.size());
    const auto shard = [&](const Seed& seed) {
      const Region region = propagator_.spread(seed, Reach::kMemoryBound);
      if (!finishes_small_statistics(region) && !is_cheaper_to_repeat(region)) return commit(region, Role::kRest);
      for (const auto& [member, split] : region.nodes) stays_whole[member] = true;
    };
    for (const ValueId input : graph_.inputs) {
      if (!is_sharded(input)) continue;
      const Placement placement = on_mesh(input_[input]->sharding, config_.inner_width).axes[axis_];
      if (placement.kind == Placement::Kind::kShard) shard({input, placement.shard_dim});
    }
    for (int node = 0; node < std::ssize(graph_.nodes); ++node) {
      if (propagator_.splits()[node] || !analysis_.signatures[node] || analysis_.is_compute_bound(node) ||
          analysis_.is_view[node] || stays_whole[node])
        continue;
      if (const auto seed = shard_of(node)) shard(*seed);
    }
  }

  Splits result() const {
    Splits splits(0);
    splits.splits = propagator_.splits();
    splits.roles = roles_;
    return splits;
  }

 private:
  bool forced() const { return problem_.strategy != Strategy::kAuto; }

  bool is_sharded(ValueId value) const {
    return !config_.moves_inputs && input_[value] != nullptr &&
           std::ranges::count(input_[value]->sharding.axes, Placement::Kind::kShard, &Placement::kind) > 0;
  }

  bool is_sharded_along(ValueId input, const ShardDim& shard_dim) const {
    return std::ranges::any_of(input_[input]->sharding.axes, [&](const Placement& placement) {
      return placement.kind == Placement::Kind::kShard && placement.shard_dim == shard_dim;
    });
  }

  void commit(const Region& region, Role role) {
    propagator_.commit(region);
    for (const auto& [node, split] : region.nodes) roles_[node] = role;
    any_ = true;
  }

  Seed seed_of(const SplitCandidate& candidate) const {
    if (candidate.dim < 0)
      return {candidate.value, input_[candidate.value]->sharding.axes[-1 - candidate.dim].shard_dim};
    return {candidate.value, {.dim = candidate.dim, .size = graph_.values[candidate.value].shape[candidate.dim]}};
  }

  /// Under a causal mask, late queries have the most to do. So the devices take turns along the sequence.
  std::optional<Region> striped(const Region& region) {
    constexpr int64_t kStripes = 8;
    constexpr int64_t kShortestStripe = 16;
    const auto is_uneven = [&](const std::pair<int, Split>& member) {
      const ArgValue* is_causal = graph_.nodes[member.first].find("is_causal");
      return is_causal != nullptr && *is_causal == ArgValue(true) &&
             analysis_.signatures[member.first]->placed_of(member.second.factor) != nullptr;
    };
    auto [value, along] = region.values.front();
    if (along.size % kStripes != 0 || along.size < kStripes * kShortestStripe * devices_ ||
        std::ranges::none_of(region.nodes, is_uneven))
      return std::nullopt;
    along.outer *= kStripes;
    along.size /= kStripes;
    Region in_stripes = propagator_.spread({value, along}, Reach::kAll);
    return in_stripes.nodes.size() == region.nodes.size() ? std::optional(std::move(in_stripes)) : std::nullopt;
  }

  /// A slice of it is little work, but there may be no room to take that of the whole.
  bool is_oversized_input(ValueId value) const {
    return input_[value] != nullptr && !input_[value]->parameter &&
           graph_.values[value].bytes() > problem_.cluster.devices.front().memory / 2;
  }

  double cost_of(ValueId value) const { return kByteCost * static_cast<double>(graph_.values[value].bytes()); }

  /// `region` is the last one that was spread.
  Worth worth_of(const Region& region) const {
    const auto ways = static_cast<double>(std::min<int64_t>(region.values.front().shard_dim.size, devices_));
    Worth worth;
    for (const auto& [index, split] : region.nodes) {
      if (analysis_.is_view[index]) continue;
      const Signature& signature = *analysis_.signatures[index];
      const Node& node = graph_.nodes[index];
      worth.work += signature.flops;
      // A halo or a place makes each shard copy what it reads or writes, so any other split of the same work is better.
      if (signature.factors[split.factor].split == Splittable::kNever)
        worth.resharding += cost_of(node.inputs.back()) + signature.flops * kUnevenShare;
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] == kNoValue) continue;
        (signature.shard_dim_of(signature.results[i].dims, split) ? worth.work : worth.reducing) +=
            cost_of(node.outputs[i]);
      }
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if (input_[analysis_.base[node.inputs[i]]] == nullptr &&
            !signature.shard_dim_of(signature.operands[i], split)) {
          worth.gathering += cost_of(node.inputs[i]) * (1 - 1 / ways);
        }
      }
      worth.is_compute_bound = worth.is_compute_bound || is_compute_bound(signature.work);
    }
    for (const auto& [value, shard_dim] : region.values) {
      const auto follows = [&, v = value](int user) { return propagator_.follows(user, v); };
      const bool is_input = input_[value] != nullptr;
      if (is_input && input_[value]->parameter) {
        ++worth.parameters;
        worth.weights += cost_of(value);
      } else if (is_input ? is_sharded(value) && !is_sharded_along(value, shard_dim)
                          : !std::ranges::all_of(analysis_.users[value], follows)) {
        worth.resharding += cost_of(value) * (1 - 1 / ways);
      } else if (const ValueId base = analysis_.base[value];
                 is_oversized_input(base) && std::ranges::count(region.values, base, &Seed::value) == 0) {
        // The view would be taken of the whole.
        worth.resharding += cost_of(base) * ways;
      }
    }
    worth.saved = worth.work * (1 - 1 / ways) - worth.resharding;
    return worth;
  }

  /// Every device waits for a BatchNorm's statistics. Between accelerators, scattering and gathering them would cost
  /// many more copies and kernels than their arithmetic does.
  bool finishes_small_statistics(const Region& region) const {
    const auto is_small = [&](const Seed& seed) { return graph_.values[seed.value].numel() < kLeastShardedStatistics; };
    const auto is_statistic = [&](const Seed& seed) { return analysis_.holds_moments(seed.value); };
    return !problem_.cluster.shared_memory && std::ranges::all_of(region.values, is_small) &&
           std::ranges::any_of(region.values, is_statistic);
  }

  /// What follows from no input, and is not kept, is computed faster on each device than it is gathered.
  bool is_cheaper_to_repeat(const Region& region) const {
    const auto repeats = [&](const auto& member) {
      return analysis_.is_input_free[member.first] &&
             (analysis_.is_repeatable[member.first] || analysis_.is_view[member.first]);
    };
    const auto is_passing = [&](const Seed& seed) {
      return graph_.values[seed.value].bytes() <= kMostRepeatedBytes && !analysis_.users[seed.value].empty();
    };
    return problem_.cluster.replicates_small_ops() && std::ranges::all_of(region.nodes, repeats) &&
           std::ranges::all_of(region.values, is_passing);
  }

  std::optional<Seed> shard_of(int index) const {
    const Node& node = graph_.nodes[index];
    const Signature& signature = *analysis_.signatures[index];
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
    for (int place = 0; place < type.rank() && (!best || best->shard_dim.size < devices_); ++place) {
      const int dim = type.order.empty() ? place : static_cast<int>(type.order[place]);
      Seed seed = seed_of({value, dim});
      // With grouped queries, only the heads of the keys can be split.
      if (analysis_.work(index) == Work::kAttention && (*dims)[dim].size() > 1) {
        const int64_t outermost = signature.factors[(*dims)[dim].front()].size;
        seed.shard_dim = {dim, 1, outermost, type.shape[dim] / std::max<int64_t>(outermost, 1)};
      }
      if (seed.shard_dim.size <= (best ? best->shard_dim.size : 1)) continue;
      const std::optional<Split> split = signature.split_of(*dims, seed.shard_dim);
      // A table is split by its rows only where it has come so.
      const bool is_by_rows =
          split && signature.placed_of(split->factor) != nullptr && !analysis_.is_compute_bound(index);
      if (split && !is_by_rows && propagator_.allows(index, *split)) best = seed;
    }
    return best;
  }

  const Problem& problem_;
  const Analysis& analysis_;
  const Graph& graph_;
  ParallelConfig config_;
  int axis_;
  int devices_;
  std::vector<const Problem::Input*> input_;
  Propagator propagator_;
  std::vector<Role> roles_;
  bool any_ = false;
};

}  // namespace

SplitCandidates rank_candidates(const Problem& problem, const Analysis& analysis) {
  return Splitter(problem, analysis, {}, kOuter).rank();
}

ByAxis<Splits> choose_splits(const Problem& problem, const Analysis& analysis, const SplitCandidates& candidates,
                             const ParallelConfig& config) {
  Splitter outer(problem, analysis, config, kOuter);
  if (config.inner_width > 1) {
    Splitter inner(problem, analysis, config, kInner);
    inner.avoid(outer);
    const std::vector<SplitCandidate> batches =
        outer.ranked_again(candidates.batches, kBatchesRankedAgain, &Worth::as_batch);
    if (config.shards_positions && batches.size() > 1) {
      outer.split_batches({batches[0]});
      inner.split_batches({batches[1]});
      inner.split_other_matmuls(Role::kBatch);
    } else {
      outer.split_batches(batches);
      inner.split_weights(inner.ranked_again(candidates.weights, SIZE_MAX, &Worth::as_weights));
      inner.split_positions(outer);
    }
    inner.shard_the_rest();
    outer.avoid(inner);
    outer.shard_the_rest();
    return {outer.result(), inner.result()};
  }
  if (config.parallelism == ParallelConfig::Parallelism::kWeights) {
    outer.split_weights(candidates.weights);
  } else if (config.parallelism == ParallelConfig::Parallelism::kEither) {
    outer.split_either(candidates);
  } else {
    outer.split_batches(candidates.batches);
    // Where the batch is one sequence, an all-to-all takes its positions to attention's heads.
    outer.split_other_matmuls(Role::kBatch, Work::kAttention);
  }
  outer.shard_the_rest();
  return {outer.result(), Splits(analysis.graph.nodes.size())};
}

}  // namespace tutti
