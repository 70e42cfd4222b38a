// What a run is doing, for the watchdog and for messages.
#include <algorithm>

#include "runtime/run.h"

namespace tutti {
namespace {

/// A device that has failed is for its worker to report.
bool is_passed(const Fence& fence) {
  try {
    return fence.passed();
  } catch (const std::exception&) {
    return true;
  }
}

}  // namespace

std::string Run::describe(int index) const {
  const Node& node = plan().program.nodes[index];
  if (node.op != ops::kTransfer) {
    return op_of(node) + " on " + (node.device == kHost ? "the host" : hardware_->device(node.device).name());
  }
  return "the copy of " + to_text(plan().program.values[node.outputs.front()]) + " from " +
         hardware_->name_of_link(plan().steps[index].sender, node.device);
}

std::string Run::range_text(int device, int first, int last) const {
  std::vector<const Node*> nodes;
  for (int position = first; position <= last; ++position) {
    const Node& node = plan().program.nodes[plan().streams[device][position]];
    if (node.work != Work::kNone || (position == last && nodes.empty())) nodes.push_back(&node);
  }
  if (nodes.size() == 1) return op_of(*nodes.front());
  return "one of the " + std::to_string(nodes.size()) + " ops from " + op_of(*nodes.front()) + " to " +
         op_of(*nodes.back());
}

int64_t Run::progress() {
  int64_t total = 0;
  for (size_t device = 0; device < lanes_.size() && program_; ++device) {
    Lane& lane = lanes_[device];
    const int done = lane.done;
    while (lane.completed < done &&
           (shared_memory_ || is_passed(marks_[plan().streams[device][lane.completed]].done))) {
      ++lane.completed;
    }
    total += done + lane.completed;
  }
  return total + inputs_bound_;
}

std::string Run::activity(int device) {
  const Lane& lane = lanes_[device];
  const std::vector<int>& stream = plan().streams[device];
  const int done = lane.done;
  const bool is_queued = lane.completed < done || (lane.has_end && !is_passed(lane.end));
  if (is_queued && done > 0) {
    const int last = std::min(lane.completed, done - 1);
    const Marks& marks = marks_[stream[last]];
    if (plan().program.nodes[stream[last]].op == ops::kTransfer && is_passed(marks.room) && !is_passed(marks.done)) {
      return "waits for " + describe(stream[last]);
    }
    int first = last;
    while (first > 0 && (!marks_[stream[first - 1]].done || !program_->kernels[stream[first - 1]])) --first;
    return "is in or before " + range_text(device, first, last);
  }
  if (done == std::ssize(stream)) return "has finished";
  const std::string& op = op_of(plan().program.nodes[stream[done]]);
  const int other = lane.waits_for;
  return other < 0 ? "is running " + op : "waits for " + hardware_->device(other).name() + " before " + op;
}

std::string Run::stall_report() {
  if (!program_ || moving_inputs_) return " tensors are being moved to their devices, or back.";
  std::string report;
  // The first copy in the plan's order that could have started and has not ended.
  int stuck = INT32_MAX;
  for (int device = 0; device < std::ssize(lanes_); ++device) {
    report += " " + hardware_->device(device).name() + " " + activity(device) + ";";
    for (int position = 0, done = lanes_[device].done; position < done && !shared_memory_; ++position) {
      const int index = plan().streams[device][position];
      const auto has_come = [&](int other) { return is_passed(marks_[other].done); };
      if (index < stuck && plan().program.nodes[index].op == ops::kTransfer && !has_come(index) &&
          is_passed(marks_[index].room) && std::ranges::all_of(plan().steps[index].fences, has_come)) {
        stuck = index;
      }
    }
  }
  if (stuck == INT32_MAX) return report + " raise TUTTI_TIMEOUT if one op can really take that long.";
  report += " what is stuck is " + describe(stuck) + ".";
  const int sender = plan().steps[stuck].sender;
  if (sender == kHost || !hardware_->link(sender, plan().program.nodes[stuck].device).is_direct()) return report;
  return report + " Start again with TUTTI_LINKS=host, which avoids direct copies. " + link_remedy();
}

}  // namespace tutti
