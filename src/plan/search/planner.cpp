// The search starts from the plain configs of each strategy, and takes the candidates in the order of their estimated
// time. One that doesn't fit adds its neighbours that need less memory. Those that may fit are lowered and simulated.
#include "plan/search/planner.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "plan/search/search_space.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// A candidate that looks this much larger than the memory is still simulated.
constexpr double kMemoryDoubt = 1.1;
/// Estimates are off by up to this much. Over slow links they know only roughly how much traffic hides behind the
/// arithmetic, and for a small model not how many of a sharded update's ops are fused.
constexpr double kBaselineDoubt = 2;
/// A later finalist must be faster by more than the simulator can be trusted to tell.
constexpr double kClearlyFaster = 0.98;
/// The least part of its time that a step keeps when it no longer repeats its forward pass.
constexpr double kWithoutRecomputing = 0.75;
/// Once a plan fits, no more are written out past this many nodes in all.
constexpr size_t kFinalistNodes = 60000;

std::vector<int64_t> peaks_of(const Plan& plan) {
  std::vector<int64_t> peaks;
  peaks.reserve(plan.forecast.devices.size());
  for (const Forecast::Device& device : plan.forecast.devices) peaks.push_back(device.peak_bytes);
  return peaks;
}

/// A candidate that has been lowered and simulated, and fits.
struct Finalist {
  std::unique_ptr<Candidate> candidate;
  Plan plan;

  double seconds() const { return plan.forecast.seconds; }
};

class Search {
 public:
  Search(const Problem& problem, CandidateFactory::Rank rank)
      : problem_(problem), cluster_(problem.cluster), space_(problem, std::move(rank)) {}

  Plan run(const StageObserver& observer) && {
    enqueue(space_.plain());
    while (!queue_.empty() && (!best_ || may_beat_best(queue_.begin()->first))) {
      consider(std::move(queue_.extract(queue_.begin()).mapped()));
    }
    if (!best_) {
      // The estimates may have been too high.
      Plan smallest = nearest_->finish(observer);
      if (!fits(cluster_, smallest, problem_.held)) refuse(smallest);
      return for_each_device(std::move(smallest), problem_);
    }
    if (!cluster_.shared_memory || best_->plan.strategy == Strategy::kPipeline) consider_baselines();
    use_spare_memory(*best_);
    if (recomputing_ && recomputing_->seconds() * kWithoutRecomputing < best_->seconds()) {
      use_spare_memory(*recomputing_);
      if (recomputing_->seconds() < kClearlyFaster * best_->seconds()) take(*std::exchange(recomputing_, std::nullopt));
    }
    for (const auto& [seconds, candidate] : queue_) {
      losers_.push_back({candidate->config(), seconds * best_->seconds() / best_estimate_,
                         std::max<int64_t>(missing(*candidate), 0)});
    }
    if (observer) best_->candidate->finish(observer);
    best_->plan.alternatives = std::move(losers_);
    return for_each_device(std::move(best_->plan), problem_);
  }

 private:
  void enqueue(Candidates candidates) {
    for (std::unique_ptr<Candidate>& candidate : candidates) {
      const double seconds = candidate->seconds();
      queue_.emplace(seconds, std::move(candidate));
    }
  }

  /// The best so far may have turned out far slower than its own estimate.
  bool may_beat_best(double estimate) const {
    return written_ < kFinalistNodes &&
           estimate < std::max(best_estimate_ * kTimeDoubt, best_->seconds() / (kTimeDoubt * kTimeDoubt));
  }

  /// One device and plain data parallelism, which take little time to simulate.
  void consider_baselines() {
    for (const ParallelConfig& config : {ParallelConfig{}, ParallelConfig{ParallelConfig::Parallelism::kBatch, 1}}) {
      const auto found =
          std::ranges::find_if(queue_, [&](const auto& entry) { return entry.second->config() == config; });
      if (found != queue_.end() && found->first < kBaselineDoubt * best_->seconds())
        consider(std::move(queue_.extract(found).mapped()));
    }
  }

  int64_t missing(const Candidate& candidate) const {
    return overflow(cluster_, candidate.least_bytes(), problem_.held).first;
  }
  int64_t missing(const Plan& plan) const { return overflow(cluster_, peaks_of(plan), problem_.held).first; }

  void consider(std::unique_ptr<Candidate> candidate) {
    Alternative verdict{candidate->config(), candidate->seconds(), missing(*candidate)};
    verdict.config.micro_batches = candidate->device_map().micro_batches;
    const int64_t most = std::ranges::max(candidate->least_bytes());
    if (static_cast<double>(verdict.missing_bytes) <= (kMemoryDoubt - 1) * static_cast<double>(most)) {
      Plan plan = candidate->finish();
      written_ += plan.program.nodes.size();
      verdict.seconds = plan.forecast.seconds;
      verdict.missing_bytes = std::max<int64_t>(missing(plan), 0);
      if (verdict.missing_bytes == 0) return rank({std::move(candidate), std::move(plan)}, verdict);
    }
    losers_.push_back(verdict);
    if (best_) return;
    const int recomputed = candidate->config().recomputed;
    if (recomputed > 0 && recomputed < ParallelConfig::kEighths) return;
    Candidates smaller = space_.smaller_than(*candidate);
    if (recomputed == 0) add_partly_recomputing(*candidate, verdict.missing_bytes, smaller);
    enqueue(std::move(smaller));
    if (nearest_ && verdict.missing_bytes >= nearest_missing_) return;
    nearest_ = std::move(candidate);
    nearest_missing_ = verdict.missing_bytes;
  }

  /// A neighbour that computes every layer again looks slower than it need be. So another computes only about as many
  /// as free the `lacking` bytes.
  void add_partly_recomputing(const Candidate& parent, int64_t lacking, Candidates& neighbours) {
    const auto all = std::ranges::find_if(neighbours, [](const auto& each) { return each->config().recomputed > 0; });
    const int64_t freed = all == neighbours.end() ? 0 : missing(parent) - missing(**all);
    if (freed <= lacking) return;
    ParallelConfig config = (*all)->config();
    config.recomputed = static_cast<int>(ParallelConfig::kEighths * lacking / freed) + 1;
    if (std::unique_ptr<Candidate> partly = space_.make(config)) neighbours.push_back(std::move(partly));
  }

  void rank(Finalist finalist, const Alternative& verdict) {
    if (!best_) best_estimate_ = std::max(finalist.candidate->seconds(), 1e-12);
    // Where memory is shared, a pipeline spares no traffic, and it is only as fast as its stages' times are right.
    const bool wins_ties =
        cluster_.shared_memory && best_ && best_->plan.config.stages > 1 && finalist.plan.config.stages <= 1;
    if (!best_ || finalist.seconds() < (wins_ties ? 1 / kClearlyFaster : kClearlyFaster) * best_->seconds())
      return take(std::move(finalist));
    losers_.push_back(verdict);
    keep_if_recomputing(std::move(finalist));
  }

  void take(Finalist finalist) {
    std::optional<Finalist> loser = std::exchange(best_, std::move(finalist));
    if (!loser) return;
    losers_.push_back({loser->plan.config, loser->seconds(), 0});
    keep_if_recomputing(std::move(*loser));
  }

  void keep_if_recomputing(Finalist loser) {
    if (loser.plan.config.recomputed > 0 && (!recomputing_ || loser.seconds() < recomputing_->seconds()))
      recomputing_ = std::move(loser);
  }

  /// Takes a variant that uses more memory, if that fits and is no slower.
  bool try_variant(Finalist& finalist, const ParallelConfig& config) {
    std::unique_ptr<Candidate> variant = space_.make(config);
    if (!variant || missing(*variant) > 0) return false;
    Plan plan = variant->finish();
    if (missing(plan) > 0 || plan.forecast.seconds > finalist.seconds()) return false;
    finalist = {std::move(variant), std::move(plan)};
    return true;
  }

  /// Bisects on the layers that are computed again. Then keeps gathered weights in half of the room that is left, since
  /// the allocator's gaps grow with what it holds.
  void use_spare_memory(Finalist& finalist) {
    ParallelConfig config = finalist.candidate->config();
    for (int too_few = 0, enough = config.recomputed; enough - too_few > 1;) {
      config.recomputed = (too_few + enough) / 2;
      (try_variant(finalist, config) ? enough : too_few) = config.recomputed;
    }
    config = finalist.candidate->config();
    config.kept_bytes = -missing(finalist.plan) / 2;
    if (config.memory.level == MemoryPolicy::Level::kReshard && config.kept_bytes > 0) try_variant(finalist, config);
  }

  [[noreturn]] void refuse(const Plan& plan) const {
    const auto [lacking, index] = overflow(cluster_, peaks_of(plan), problem_.held);
    const Cluster::Device& device = cluster_.devices[index];
    const Forecast::Device& forecast = plan.forecast.devices[index];
    const int64_t held = problem_.held.empty() ? 0 : problem_.held[index];
    std::string message = "this step needs " + bytes_text(forecast.peak_bytes + held) + " on " + device.name +
                          ", which has " + bytes_text(device.memory) + ": " + bytes_text(lacking) +
                          " is missing with the smallest plan (" + to_text(plan.config, cluster_.size()) + ").";
    if (held > 0) message += " Tensors outside the step hold " + bytes_text(held) + " of that.";
    message += largest_text(forecast.largest) +
               " Nothing was changed by what did not fit. Use a smaller batch or model, or add a device";
    if (space_.has_pins()) message += ", or pin less";
    throw OutOfMemoryError(message + (problem_.strategy == Strategy::kAuto ? "." : ", or let the strategy be auto."));
  }

  const Problem& problem_;
  const Cluster& cluster_;
  SearchSpace space_;
  std::multimap<double, std::unique_ptr<Candidate>> queue_;
  std::optional<Finalist> best_;
  /// The fastest loser that computes every layer again, and may need to for only some.
  std::optional<Finalist> recomputing_;
  /// Of the first candidate that fitted.
  double best_estimate_ = 0;
  size_t written_ = 0;
  std::vector<Alternative> losers_;
  std::unique_ptr<Candidate> nearest_;
  int64_t nearest_missing_ = 0;
};

}  // namespace

SplitCandidates Planner::candidates_for(const Problem& problem, const Analysis& analysis) {
  Key key = structure_of(analysis.graph);
  key.add(problem.cluster.size());
  for (const Problem::Input& input : problem.inputs) {
    for (const Placement& placement : input.sharding.axes)
      key.add(placement.kind == Placement::Kind::kShard ? placement.shard_dim.dim : -1);
    key.add(input.parameter ? 1 : 0);
  }
  if (const auto* known = candidates_.find(key)) return *known;
  ++searches_;
  return candidates_.insert(key, rank_candidates(problem, analysis));
}

Plan Planner::plan(const Problem& problem, const StageObserver& observer) {
  return Search(problem, std::bind_front(&Planner::candidates_for, this)).run(observer);
}

std::optional<Plan> Planner::plan_with(const Problem& problem, const ParallelConfig& config,
                                       const StageObserver& observer) {
  CandidateFactory factory(problem, std::bind_front(&Planner::candidates_for, this));
  Plan plan = factory.make(config)->finish(observer);
  if (!fits(problem.cluster, plan, problem.held)) return std::nullopt;
  return for_each_device(std::move(plan), problem);
}

std::pair<int64_t, int> overflow(const Cluster& cluster, std::span<const int64_t> needed,
                                 std::span<const int64_t> held) {
  std::vector<int64_t> excess(cluster.size());
  for (int i = 0; i < cluster.size(); ++i)
    excess[i] = needed[i] + (held.empty() ? 0 : held[i]) - cluster.devices[i].memory;
  const auto worst = std::ranges::max_element(excess);
  return {cluster.shared_memory ? std::reduce(excess.begin(), excess.end()) : *worst,
          static_cast<int>(worst - excess.begin())};
}

bool fits(const Cluster& cluster, const Plan& plan, std::span<const int64_t> held) {
  return overflow(cluster, peaks_of(plan), held).first <= 0;
}

}  // namespace tutti
