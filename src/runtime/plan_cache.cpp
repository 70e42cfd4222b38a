#include "runtime/plan_cache.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <utility>

#include "devices/cache_folder.h"
#include "observe/explain.h"
#include "observe/journal.h"
#include "observe/long_wait.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// The cache is bounded by its nodes, of which each takes about a kilobyte, and by the number of its plans.
constexpr size_t kCachedNodesPerDevice = size_t{1} << 16;
constexpr size_t kMostCachedPlans = 512;
/// However large they are, since one step may take several.
constexpr size_t kFewestCachedPlans = 16;

/// The plan that replaces one which ran out of memory is smaller by this share of what the device held, if it can be.
constexpr int64_t kRetreatShare = 16;

size_t capacity_for(const Cluster& cluster) { return kCachedNodesPerDevice * cluster.size(); }

size_t weight_of(const Program& program, const Cluster& cluster) {
  const size_t capacity = capacity_for(cluster);
  return std::clamp(program.plan.program.nodes.size(), capacity / kMostCachedPlans, capacity / kFewestCachedPlans);
}

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int64_t peak_on(const Program& program, int device) { return program.plan.forecast.devices[device].peak_bytes; }

StageObserver stage_printer() {
  return [last = std::string()](std::string_view stage, const std::string& text) mutable {
    std::cerr << "tutti: " << stage << (text == last ? " changes nothing\n" : " gives\n" + text);
    last = text;
  };
}

}  // namespace

void Planned::count(Stats& stats) const {
  stats.plans_built += is_new ? 1 : 0;
  stats.strategies_searched += searched ? 1 : 0;
  stats.plan_seconds += seconds;
}

PlanCache::PlanCache(Cluster cluster, bool tunes)
    : cluster_(std::move(cluster)),
      tuner_(tunes ? std::make_unique<Tuner>(cache_folder()) : nullptr),
      programs_(capacity_for(cluster_)),
      families_(capacity_for(cluster_)),
      headroom_(cluster_.size()) {}

std::vector<int64_t> PlanCache::with_headroom(std::span<const int64_t> held) const {
  std::vector<int64_t> reserved = headroom_;
  for (size_t device = 0; device < held.size(); ++device) reserved[device] += held[device];
  return reserved;
}

Planned PlanCache::build(const std::shared_ptr<PlanRequest>& request, std::span<const int64_t> reserved,
                         const char* why, const PlanFamily::Choice* choice) {
  const auto start = std::chrono::steady_clock::now();
  const LongWait shown("planning");
  request->problem.held.assign(reserved.begin(), reserved.end());
  const StageObserver observer = request->debug >= 3 ? stage_printer() : StageObserver();
  std::optional<Plan> plan;
  if (choice != nullptr) {
    request->problem.earlier = choice->decisions;
    const auto forget = c10::make_scope_exit([&] { request->problem.earlier.reset(); });
    plan = planner_.plan_with(request->problem, choice->config, observer);
  }
  const bool searched = !plan;
  // A rerun has no key, and does not come again.
  const bool tunes = tuner_ && request->key != Key();
  if (searched) {
    plan = tunes && !request->problem.is_trial ? tuner_->plan(planner_, request->problem, observer)
                                               : planner_.plan(request->problem, observer);
  }
  auto program = std::make_shared<const Program>(std::move(*plan), cluster_, request);
  if (tunes) tuner_->watch(program->serial, request->problem, searched ? 0 : choice->program);
  const double seconds = seconds_since(start);
  journal().planned(seconds);
  if (request->debug >= 1) {
    std::cerr << "tutti: new plan for " << request->problem.graph.nodes.size() << " nodes, because " << why << '\n'
              << explain(program->plan, cluster_) << to_text(program->plan.program);
  }
  return {.program = std::move(program), .is_new = true, .searched = searched, .seconds = seconds};
}

Planned PlanCache::resize(PlanFamily& family, const Key& key, const Outline& outline,
                          std::span<const int64_t> reserved) {
  const auto start = std::chrono::steady_clock::now();
  std::shared_ptr<const Program> program =
      family.resized(key, outline, reserved, [&](const Program& each) { return fits(cluster_, each.plan, reserved); });
  return {.program = std::move(program), .seconds = seconds_since(start)};
}

void PlanCache::keep(const Key& key, const std::shared_ptr<const Program>& program, std::span<const int64_t> held) {
  programs_.erase(key);
  programs_.insert(key, {program, !fits(cluster_, program->plan, with_headroom(held))}, weight_of(*program, cluster_));
}

Planned PlanCache::program_for(const Key& key, const Config& config, std::span<const int64_t> held,
                               int64_t held_on_host, c10::function_ref<Outline()> outline,
                               c10::function_ref<std::shared_ptr<PlanRequest>()> describe) {
  const std::scoped_lock lock(mutex_);
  const std::vector<int64_t> reserved = with_headroom(held);
  const Entry* cached = programs_.find(key);
  bool is_tuned_away = cached != nullptr && is_outdated(*cached->program);
  const auto has_room = [&](const Program& program, std::span<const int64_t> taken) {
    return fits(cluster_, program.plan, taken) && missing_on_host(cluster_, program.plan, held_on_host) <= 0;
  };
  if (cached != nullptr && !is_tuned_away && has_room(*cached->program, cached->is_tight ? held : std::span(reserved)))
    return {cached->program};
  Outline sizes = outline();
  const auto* known = families_.find(sizes.structure);
  std::shared_ptr<PlanFamily> family = known != nullptr ? *known : std::make_shared<PlanFamily>();
  Planned resized = is_tuned_away ? Planned() : resize(*family, key, sizes, reserved);
  is_tuned_away = is_tuned_away || (resized.program && is_outdated(*resized.program));
  if (is_tuned_away) {
    families_.erase(sizes.structure);
    family = std::make_shared<PlanFamily>();
  } else if (resized.program && has_room(*resized.program, reserved)) {
    return resized;
  }
  const PlanFamily::Choice* near = cached == nullptr ? family->choice_for(sizes) : nullptr;
  const char* why = is_tuned_away       ? "TUTTI_TUNE goes on to another split"
                    : cached != nullptr ? "the last one no longer fits"
                    : known == nullptr  ? "no graph so far had this structure"
                    : near != nullptr   ? "no plan so far takes these sizes"
                                        : "its sizes are far from those so far";

  const std::shared_ptr<PlanRequest> request = describe();
  request->key = key;
  request->debug = config.debug;
  request->problem.cluster = cluster_;
  request->problem.held_on_host = held_on_host;
  request->problem.strategy = config.strategy;
  request->problem.mesh = config.mesh;
  request->problem.varying_sizes = family->varying_sizes(sizes);
  Planned planned;
  try {
    planned = build(request, reserved, why, near);
  } catch (const OutOfMemoryError&) {
    if (std::ranges::max(headroom_) == 0) throw;
    planned = build(request, held, why);
  }
  keep(key, planned.program, held);
  families_.insert(sizes.structure, family, weight_of(*planned.program, cluster_));
  family->add(planned.program, std::move(sizes), planned.searched);
  return planned;
}

std::shared_ptr<const Program> PlanCache::plan_once(const std::shared_ptr<PlanRequest>& request,
                                                    std::span<const int64_t> held) {
  const std::scoped_lock lock(mutex_);
  return build(request, held, "an error has left part of a launch to be run again").program;
}

void PlanCache::note_time(const Program& program, double seconds) {
  if (tuner_) tuner_->note_time(program.serial, seconds);
}

Planned PlanCache::smaller_than(const Program& failed, std::span<const int64_t> held, std::span<const int> devices) {
  const std::scoped_lock lock(mutex_);
  // A run that was queued behind another which failed finds that one's new plan.
  if (const Entry* cached = programs_.find(failed.request->key)) {
    const auto is_smaller = [&](int device) { return peak_on(*cached->program, device) < peak_on(failed, device); };
    if (std::ranges::all_of(devices, is_smaller) && fits(cluster_, cached->program->plan, held))
      return {cached->program};
  }
  std::vector<int64_t> taken(held.begin(), held.end());
  taken.resize(cluster_.size());
  const auto request = std::make_shared<PlanRequest>(*failed.request);
  request->problem.is_trial = true;
  for (const bool retreats : {true, false}) {
    std::vector<int64_t> reserved = retreats ? with_headroom(taken) : taken;
    for (const int device : devices) {
      const int64_t peak = peak_on(failed, device);
      const int64_t allowed = peak - 1 - (retreats ? (peak + taken[device]) / kRetreatShare : 0);
      reserved[device] = std::max(reserved[device], cluster_.devices[device].memory - allowed);
    }
    try {
      Planned planned = build(request, reserved, "the last one ran out of memory");
      for (const int device : devices) {
        // Gaps don't take half of a device. That was one kernel's workspace or another process, which says little
        // about other graphs.
        const int64_t wanted = reserved[device] - taken[device];
        const int64_t memory = cluster_.devices[device].memory;
        if (wanted > memory / 2) continue;
        // The real limit lies anywhere between the two plans, and the new one may be far smaller than was asked.
        const int64_t halfway = (peak_on(failed, device) + peak_on(*planned.program, device)) / 2;
        headroom_[device] =
            std::max({headroom_[device], wanted, std::min(memory - taken[device] - halfway, memory / 2)});
      }
      keep(request->key, planned.program, held);
      families_ = LruCache<std::shared_ptr<PlanFamily>>(capacity_for(cluster_));
      return planned;
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run reports why it failed
    }
  }
  return {};
}

}  // namespace tutti
