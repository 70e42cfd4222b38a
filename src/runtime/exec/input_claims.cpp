#include "runtime/exec/input_claims.h"

#include <algorithm>

#include "plan/search/planner.h"

namespace tutti {
namespace {

/// The fraction of a device's memory, which plans leave free, that may hold old values beyond the plan.
constexpr int64_t kOldValueFraction = 256;

int64_t room_for_old_values(const Cluster& cluster) {
  return std::ranges::min(cluster.devices, {}, &Cluster::Device::memory).memory / kOldValueFraction;
}

}  // namespace

InputClaims::InputClaims(const Program* whole, const Program* program, const Launch& launch)
    : given(launch.inputs.size()),
      spared(launch.inputs.size()),
      clobbered(program != nullptr ? program->plan.input_shardings.size() : launch.inputs.size()),
      whole_(whole),
      program_(program) {}

void InputClaims::choose(const Launch& launch, const Cluster& cluster, bool keeps_all) {
  if (!keeps_all) choose_given(launch, cluster);
  if (!cluster.shared_memory) choose_spared(launch, cluster);
}

/// An input that an output may fall back to is kept to the end. So is every other, if that costs accelerators next to
/// nothing, since the launch can then be run again. Otherwise those that a rerun may need are, if there is room.
void InputClaims::choose_given(const Launch& launch, const Cluster& cluster) {
  constexpr int64_t kNegligibleFraction = 64;
  const Plan& plan = whole_->plan;
  const Problem& problem = launch.request->problem;
  const bool overlaps = runs_overlap(cluster);
  for (size_t i = 0; i < given.size(); ++i)
    given[i] = problem.inputs[i].donated && !(overlaps && plan.input_shardings[i].on_host());
  for (const int input : problem.replaces) {
    if (input >= 0) given[input] = false;
  }
  int64_t all = 0;
  int64_t for_reruns = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    const int64_t bytes = given[i] ? launch.inputs[i].buffer->type().bytes() : 0;
    all += bytes;
    for_reruns += program_->reruns_read[i] ? bytes : 0;
  }
  const int64_t peak = std::ranges::max_element(plan.forecast.devices, {}, &Forecast::Device::peak_bytes)->peak_bytes;
  if (overlaps && all <= std::min(room_for_old_values(cluster) / 2, peak / kNegligibleFraction))
    return given.assign(given.size(), false);
  if (for_reruns == 0) return;
  std::vector<int64_t> taken = launch.held;
  taken.resize(cluster.size());
  // As much again stays free, for what no plan counts.
  for (int64_t& bytes : taken) bytes += 2 * for_reruns;
  if (!fits(cluster, plan, taken)) return;
  for (size_t i = 0; i < given.size(); ++i) given[i] = given[i] && !program_->reruns_read[i];
}

/// Running statistics and totals change in the middle of a step, when any later allocation may yet fail. Their old
/// values are what training goes on from, and the room that plans leave free is enough to keep the small ones.
void InputClaims::choose_spared(const Launch& launch, const Cluster& cluster) {
  constexpr int64_t kSmallBytes = 16384;
  int64_t room = room_for_old_values(cluster) / 2;
  for (size_t i = 0; i < given.size(); ++i) {
    const Launch::Input& input = launch.inputs[i];
    const int64_t bytes = input.buffer->type().bytes();
    spared[i] = input.donated && !given[i] && !launch.request->problem.inputs[i].updated &&
                !whole_->plan.input_shardings[i].on_host() && bytes <= std::min(kSmallBytes, room);
    if (spared[i]) room -= bytes;
  }
}

int InputClaims::input_under(const Step::Reuse& reuse) const {
  const int input = reuse.operand < 0 ? -1 : program_->input_of[reuse.root];
  return input >= 0 && spared[input] ? kSpared : input;
}

bool InputClaims::overwrites_for_good(int node) const {
  const Step& step = program_->plan.steps[node];
  const auto takes_input = [&](const Step::Reuse& reuse) { return input_under(reuse) >= 0; };
  return program_->plan.program.nodes[node].op == OpKind::kCommit ||
         (!step.deferred && std::ranges::any_of(step.reuses, takes_input));
}

void InputClaims::note_overwritten(int node) {
  for (const Step::Reuse& reuse : program_->plan.steps[node].reuses) {
    if (const int input = input_under(reuse); input >= 0) clobbered[input] = true;
  }
}

}  // namespace tutti
