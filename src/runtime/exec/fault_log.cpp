#include "runtime/exec/fault_log.h"

#include <algorithm>
#include <array>

#include "runtime/exec/describe.h"
#include "runtime/exec/division.h"

namespace tutti {

FaultLog::FaultLog(const Program* whole, const Program* program, const Launch& launch, const Hardware& hardware,
                   const Progress& progress)
    : whole_(whole),
      program_(program),
      launch_(launch),
      hardware_(hardware),
      progress_(progress),
      ran_out_(hardware.size()),
      losses_(hardware.size()) {}

int FaultLog::in_whole(int node) const {
  return node >= 0 && whole_->division ? whole_->division->machines.front().nodes[node] : node;
}

void FaultLog::fail(Failure failure, int node) { fail_elsewhere(std::move(failure), in_whole(node)); }

void FaultLog::fail_elsewhere(Failure failure, int node) {
  const int op = node < 0 ? -1 : whole_->plan.program.nodes[node].origin.op;
  note({op < 0 ? Fault::Kind::kRun : Fault::Kind::kOp, op, std::move(failure)}, node);
}

void FaultLog::fail(Fault fault) { note(std::move(fault), -1); }

void FaultLog::note(Fault fault, int node) {
  Failure& failure = fault.failure;
  if (node >= 0) {
    const Node& failed = whole_->plan.program.nodes[node];
    const auto line = std::ranges::find(launch_.lines, failed.origin.op, &decltype(launch_.lines)::value_type::first);
    if (line != launch_.lines.end()) failure.cause += " (called at " + *line->second + ")";
    if (failed.device != kHost) failure = blaming_memory(std::move(failure), std::array{failed.device});
  }
  const std::scoped_lock lock(mutex_);
  // A bad link explains whatever else went wrong, and so does an earlier node, whose results crossed as zeros.
  const bool is_grave = failure.kind == Failure::Kind::kDevice;
  const bool is_earlier = hardware_.process_group() != nullptr && node < failed_node_ && !abandoned_;
  if (!failure_ || (failure_->kind != Failure::Kind::kDevice && (is_grave || is_earlier))) {
    failure_ = std::make_shared<const Failure>(failure);
    failed_node_ = node;
  }
  if (fault.kind != Fault::Kind::kRun || faults_.empty() || faults_.back().failure.cause != failure.cause)
    faults_.push_back(std::move(fault));
  failed_ = true;
}

void FaultLog::fail_at(int node, const std::exception& error) {
  fail(Failure::of(describe_node(program_->plan, hardware_, node), error), node);
}

Failure FaultLog::blaming_memory(Failure failure, std::span<const int> devices) {
  // Only rank 0 has the forecast.
  if (failure.kind != Failure::Kind::kOutOfMemory || launch_.assignment) return failure;
  const std::vector<Forecast::Device>& forecasts = whole_->plan.forecast.devices;
  const int device = std::ranges::max(devices, {}, [&](int each) { return forecasts[each].peak_bytes; });
  const Cluster::Device& own = hardware_.cluster().devices[device];
  failure.cause += " The step was planned to take " + bytes_text(forecasts[device].peak_bytes) + " of the " +
                   bytes_text(own.memory) + " on " + own.name + "." + largest_text(forecasts[device].largest) +
                   " Set TUTTI_MEMORY lower to leave more room, use a smaller batch, or add a device.";
  ran_out_[device] = true;
  return failure;
}

void FaultLog::lose_device(int device, const std::exception& error) {
  const Progress::Lane& lane = progress_.lane(device);
  const int last = std::min<int>(lane.done, static_cast<int>(program_->plan.device_nodes[device].size()) - 1);
  const std::scoped_lock lock(mutex_);
  if (losses_[device].empty()) {
    losses_[device] =
        hardware_.name(device) + " failed" +
        (last < 0 ? "" : " in " + describe_steps(program_->plan, device, std::min<int>(lane.sound, last), last));
  }
  if (loss_.empty()) loss_ = message_of(error);
  all_tainted_ = true;
  failed_ = true;
}

void FaultLog::lose_machines(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::make_shared<const Failure>(Failure{cause, Failure::Kind::kDevice});
  failed_node_ = -1;
  failed_ = abandoned_ = all_tainted_ = true;
}

void FaultLog::taint(int node) { taint_elsewhere(in_whole(node)); }

void FaultLog::taint_elsewhere(int node) {
  const std::scoped_lock lock(mutex_);
  tainted_.push_back(node);
}

void FaultLog::taint_all() {
  const std::scoped_lock lock(mutex_);
  all_tainted_ = true;
}

/// One device can take others with it, and the first to notice need not be the one that was to blame.
void FaultLog::report_losses(bool is_followed) {
  std::string losses;
  for (const std::string& loss : losses_) {
    if (!loss.empty()) losses += (losses.empty() ? "" : ", and ") + loss;
  }
  if (losses.empty()) return;
  if (is_followed) losses += ", or in a later launch";
  failure_ = std::make_shared<const Failure>(
      Failure{losses + ": " + loss_ + (loss_.ends_with('.') ? "" : ".") +
                  " What is on a failed device is lost. Start the process again, from a checkpoint.",
              Failure::Kind::kDevice});
  failed_node_ = -1;
}

std::vector<bool> FaultLog::tainted_outputs() const {
  const Graph& graph = whole_->plan.program;
  std::vector<bool> bad(graph.values.size(), all_tainted_);
  std::vector<bool> is_tainted(graph.nodes.size());
  for (const int node : tainted_) is_tainted[node] = true;
  for (int n = 0; n < std::ssize(graph.nodes); ++n) {
    const Node& node = graph.nodes[n];
    const auto is_bad = [&](ValueId input) { return bad[input]; };
    if (!is_tainted[n] && std::ranges::none_of(node.inputs, is_bad)) continue;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) bad[output] = true;
    }
  }
  std::vector<bool> outputs(whole_->plan.output_shardings.size());
  auto value = graph.outputs.begin();
  for (const Part& part : whole_->plan.output_parts()) {
    if (bad[*value++]) outputs[part.owner] = true;
  }
  return outputs;
}

}  // namespace tutti
