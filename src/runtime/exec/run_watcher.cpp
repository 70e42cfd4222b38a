#include "runtime/exec/run_watcher.h"

#include <algorithm>
#include <set>

#include "distributed/transport/process_group.h"
#include "ir/collective.h"
#include "runtime/exec/describe.h"

namespace tutti {
namespace {

std::string advice_on_links() {
  return " Start again with TUTTI_LINKS=host, which avoids direct copies. " + link_remedy();
}

}  // namespace

bool RunWatcher::has_come(int node) const {
  return !run_.progress.has_events() || seems_passed(run_.progress.events(node).done);
}

int64_t RunWatcher::progress() {
  const std::scoped_lock lock(mutex_);
  int64_t total = run_.progress.moves();
  for (int device = 0; device < std::ssize(completed_) && run_.program; ++device) {
    const int done = run_.progress.lane(device).done;
    int& completed = completed_[device];
    while (completed < done && has_come(run_.plan().device_nodes[device][completed])) ++completed;
    total += done + completed;
  }
  for (int rank = 1; run_.hardware->workers() != nullptr && rank < run_.hardware->process_group()->size(); ++rank)
    total += run_.hardware->process_group()->heartbeat_of(rank).progress;
  return total;
}

std::string RunWatcher::activity(int device) const {
  const Plan& plan = run_.plan();
  const Progress::Lane& lane = run_.progress.lane(device);
  const std::vector<int>& nodes = plan.device_nodes[device];
  const int done = lane.done;
  const auto describe = [&](int position) { return describe_node(plan, *run_.hardware, nodes[position]); };
  // Only the steps after the last event that it has passed can be what holds an accelerator up.
  const auto steps_to = [&](int last) {
    int first = last;
    while (first > 0 && (!run_.progress.events(nodes[first - 1]).done || !run_.program->kernels[nodes[first - 1]]))
      --first;
    return describe_steps(plan, device, first, last);
  };
  const bool is_queued = completed_[device] < done || (lane.has_end && !seems_passed(lane.end));
  if (is_queued && done > 0 && run_.progress.has_events()) {
    const int last = std::min(completed_[device], done - 1);
    if (is_copy(run_.node(nodes[last])) && seems_passed(run_.progress.events(nodes[last]).room) &&
        !has_come(nodes[last]))
      return "waits for " + describe(last);
    return "is in or before " + steps_to(last);
  }
  if (done == std::ssize(nodes)) return "has finished";
  const Node& next = run_.node(nodes[done]);
  if (const int other = lane.waits_for; other >= 0)
    return "waits for " + run_.hardware->name(other) + " before " + (is_copy(next) ? describe(done) : op_of(next));
  if (is_copy(next)) return "waits for " + describe(done);
  return "is running " + (run_.hardware->device(device).stream() ? steps_to(done) : op_of(next));
}

/// The first copy in the plan's order that could have started and has not ended.
std::optional<StuckCopy> RunWatcher::stuck_copy() const {
  if (const std::optional<StuckCopy> trial = communicator_->stuck_trial()) return trial;
  std::set<int> stuck;
  for (int device = 0; device < std::ssize(completed_) && run_.progress.has_events(); ++device) {
    // A stream's later copies only queue behind its first.
    std::set<int> busy;
    for (int position = 0, done = run_.progress.lane(device).done; position < done; ++position) {
      const int index = run_.plan().device_nodes[device][position];
      const Node& node = run_.node(index);
      if (!is_copy(node) || has_come(index)) continue;
      const Step& step = run_.plan().steps[index];
      const bool is_transfer = node.op == OpKind::kTransfer;
      const bool has_own_way =
          is_host_copy(node) || (is_transfer && (step.sender == kHost || !run_.hardware->is_local(step.sender)));
      const int stream = has_own_way ? step.sender : !is_transfer && body_of<Pulls>(node).in_background ? -2 : -3;
      if (busy.insert(stream).second && seems_passed(run_.progress.events(index).room) &&
          std::ranges::all_of(step.events, [&](int source) { return has_come(source); }))
        stuck.insert(index);
    }
  }
  if (stuck.empty()) return std::nullopt;
  const std::vector<Inflow> inflows = inflows_of(run_.plan().program, run_.node(*stuck.begin()));
  return StuckCopy{*stuck.begin(), inflows.size() == 1 ? std::optional(inflows.front().from) : std::nullopt};
}

std::string RunWatcher::activities() {
  const std::scoped_lock lock(mutex_);
  const Hardware& hardware = *run_.hardware;
  std::string report;
  for (int device = 0; device < hardware.size() && run_.program; ++device) {
    if (hardware.is_local(device)) report += " " + hardware.name(device) + " " + activity(device) + ";";
  }
  for (int rank = 1; hardware.workers() != nullptr && rank < hardware.process_group()->size(); ++rank)
    report += hardware.process_group()->heartbeat_of(rank).activity;
  return report;
}

std::string RunWatcher::stall_report() {
  if (const std::shared_ptr<DistributedBuffer> moving = run_.progress.moving()) {
    const std::string copy = " what is stuck is a copy of " + to_text(moving->type());
    if (!run_.cluster().is_one_machine_of_accelerators() || moving->sharding_on(*run_.hardware).on_host())
      return copy + " between the host and its devices.";
    return copy + " to other devices." + advice_on_links();
  }
  if (!run_.program) return " the run has no plan.";
  std::string report = activities();
  const std::optional<StuckCopy> stuck = stuck_copy();
  if (!stuck) return report + " raise TUTTI_TIMEOUT if one op can really take that long.";
  Hardware& hardware = *run_.hardware;
  const auto [index, sender] = *stuck;
  report +=
      " what is stuck is " +
      (sender ? describe_copy(run_.plan(), hardware, index, *sender) : describe_node(run_.plan(), hardware, index)) +
      ".";
  const auto is_direct = [&](const Inflow& inflow) {
    return inflow.from != kHost && hardware.is_local(inflow.from) &&
           hardware.link(inflow.from, run_.node(index).device).is_direct();
  };
  if (std::ranges::none_of(inflows_of(run_.plan().program, run_.node(index)), is_direct)) return report;
  return report + advice_on_links();
}

}  // namespace tutti
