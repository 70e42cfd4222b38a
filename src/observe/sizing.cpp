#include "observe/sizing.h"

#include <algorithm>
#include <memory>

#include "cluster/spread.h"
#include "plan/cost/simulate.h"
#include "plan/search/fit.h"
#include "plan/search/planner.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// One recording serves pools of all sizes. A pin beyond the pool wraps around, as `cuda:N` does under `tutti run`.
void wrap_pins(Problem& problem) {
  const auto wrap = [&](int& pin) { pin = pin == kUnpinned ? pin : pin % problem.cluster.size(); };
  for (Problem::Input& input : problem.inputs) wrap(input.pin);
  for (Node& node : problem.graph.nodes) wrap(node.origin.pin);
}

/// Takes the launches in order, and follows where each leaves its tensors.
class StepSizer {
 public:
  StepSizer(const StepLog& log, const Cluster& cluster, const Config& config)
      : log_(log), cluster_(cluster), config_(config), places_(log.tensors.size()) {}

  void add(const StepLog::Launch& launch) {
    Problem problem = problem_for(launch);
    Known* known = nullptr;
    try {
      known = &plan_for(launch, problem);
    } catch (const OutOfMemoryError&) {
      if (!cluster_.can_offload() || !offload_others(launch)) throw;
      problem = problem_for(launch);
      known = &plan_for(launch, problem);
    }
    const std::shared_ptr<const Plan>& plan = known->plan;
    for (size_t i = 0; i < launch.inputs.size(); ++i) places_[launch.inputs[i]] = plan->input_shardings[i];
    for (size_t i = 0; i < launch.outputs.size(); ++i) places_[launch.outputs[i]] = plan->output_shardings[i];

    const Forecast& forecast = plan->forecast;
    sizing_.seconds += forecast.seconds;
    sizing_.host_bytes = std::max(sizing_.host_bytes, forecast.host_bytes + problem.held_on_host);
    for (int device = 0; device < cluster_.size(); ++device)
      sizing_.peak_bytes = std::max(sizing_.peak_bytes, forecast.devices[device].peak_bytes + problem.held[device]);
    known->seconds += forecast.seconds;
    if (known->seconds < most_seconds_) return;
    most_seconds_ = known->seconds;
    if (sizing_.main_run && sizing_.main_run->plan == plan) return;
    const Profile times = profile(problem, *plan);
    sizing_.main_run = {plan, forecast.seconds, {}, launch.weights};
    for (size_t n = 0; n < times.ends.size(); ++n)
      sizing_.main_run->spans.push_back({times.ends[n] - times.seconds[n], times.ends[n]});
  }

  const Sizing& sizing() const { return sizing_; }

 private:
  struct Known {
    Key key;
    std::shared_ptr<const Plan> plan;
    /// Of all its runs.
    double seconds = 0;
  };

  Sharding place_of_other(int tensor) const {
    if (places_[tensor]) return *places_[tensor];
    if (!log_.tensors[tensor].is_computed) return Sharding::whole(kHost);
    return spread_over(cluster_, log_.tensors[tensor].type).value_or(Sharding::whole(0));
  }

  Problem problem_for(const StepLog::Launch& launch) const {
    Problem problem = launch.problem;
    problem.cluster = cluster_;
    wrap_pins(problem);
    problem.strategy = config_.strategy;
    problem.mesh = config_.mesh;
    problem.is_trial = true;
    for (size_t i = 0; i < launch.inputs.size(); ++i) {
      Problem::Input& input = problem.inputs[i];
      const int tensor = launch.inputs[i];
      input.sharding = places_[tensor].value_or(Sharding::whole(kHost));
      input.settles = input.sharding.on_host() && !input.parameter &&
                      (!input.donated || input.updated || log_.tensors[tensor].is_computed);
    }
    problem.held.assign(cluster_.size(), 0);
    for (const int tensor : launch.others) {
      const Sharding place = place_of_other(tensor);
      place.count_bytes(log_.tensors[tensor].type, 1, problem.held);
      problem.held_on_host += place.offloaded_bytes(log_.tensors[tensor].type);
    }
    return problem;
  }

  /// Says whether any was on a device.
  bool offload_others(const StepLog::Launch& launch) {
    bool has_any = false;
    for (const int tensor : launch.others) {
      Sharding place = place_of_other(tensor);
      if (place.on_host() || place.offloaded) continue;
      has_any = place.offloaded = true;
      places_[tensor] = std::move(place);
    }
    return has_any;
  }

  /// The micro-steps of gradient accumulation share their plans.
  Known& plan_for(const StepLog::Launch& launch, const Problem& problem) {
    Key key = launch.key;
    for (const Problem::Input& input : problem.inputs) key.add_sharding(input.sharding);
    const auto known = std::ranges::find_if(known_, [&](const Known& each) {
      return each.key == key && fits(cluster_, *each.plan, problem.held) &&
             missing_on_host(cluster_, *each.plan, problem.held_on_host) <= 0;
    });
    if (known != known_.end()) return *known;
    known_.push_back({std::move(key), std::make_shared<const Plan>(planner_.plan(problem))});
    return known_.back();
  }

  const StepLog& log_;
  const Cluster& cluster_;
  const Config& config_;
  Planner planner_;
  std::vector<std::optional<Sharding>> places_;
  std::vector<Known> known_;
  double most_seconds_ = 0;
  Sizing sizing_;
};

}  // namespace

Sizing size_step(const StepLog& log, const Cluster& cluster, const Config& config) {
  try {
    if (config.mesh) config.mesh->check_size(cluster.size());
    StepSizer sizer(log, cluster, config);
    for (const StepLog::Launch& launch : log.launches) sizer.add(launch);
    return sizer.sizing();
  } catch (const Error& error) {
    return {.refusal = error.what()};
  }
}

}  // namespace tutti
