#include "distributed/execution/run_requests.h"

#include <algorithm>

#include "distributed/execution/flags.h"
#include "distributed/transport/workers.h"
#include "distributed/wire/codec.h"
#include "distributed/wire/validate.h"

namespace tutti {

void across_machines(RunState& run, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    run.faults.lose_machines(run.hardware->process_group()->lose(error));
  }
}

void RunRequests::send(Exchange& exchange) {
  Workers& workers = *run_.hardware->workers();
  workers.process_group().check();
  const Program& program = *run_.program;
  const std::vector<int>& ranks = program.routes->ranks;
  if (ranks.size() == 1) return;
  const Graph& graph = run_.plan().program;
  const std::vector<Part> parts = run_.plan().input_parts();
  sent_at_ = run_.seconds_at(Progress::Clock::now());
  first_output_ = workers.reserve(std::ssize(graph.outputs) + 1);
  program.names.resize(workers.process_group().size());
  for (const int rank : std::span(ranks).subspan(1)) {
    at::Tensor& name = program.names[rank];
    if (!name.defined()) {
      name = workers.remote_handle(rank, workers.reserve(1));
      exchange.hold(workers.post(rank, wire::Define{Workers::handle_of(name), {run_.program, &run_.plan()}}));
    }
    wire::RunRequest request{.plan = Workers::handle_of(name),
                             .numbers = run_.launch.numbers,
                             .spared = run_.inputs.spared,
                             .first_output = first_output_,
                             .failed = run_.faults.has_failed(),
                             .flags = global_flags(),
                             .flushes_denormals = run_.launch.flushes_denormals};
    for (const auto [input, device] : parts) {
      const at::Tensor& part = run_.values[graph.inputs[request.inputs.size()]];
      const bool is_there = part.defined() && run_.cluster().rank_of(device) == rank;
      request.inputs.push_back({is_there ? Workers::handle_of(part) : wire::kNoHandle, run_.inputs.given[input]});
    }
    exchange.hold(workers.post(rank, std::move(request)));
  }
}

void RunRequests::merge_replies() {
  for (const int rank : std::span(run_.program->routes->ranks).subspan(1))
    merge(wire::decode<wire::RunReply>(run_.hardware->process_group()->take(rank, tags::kRunReply)), rank);
}

void RunRequests::merge(const wire::RunReply& reply, int rank) {
  const Plan& plan = run_.plan();
  wire::validate(reply, plan, run_.cluster(), rank);
  if (const auto& failure = reply.failure) {
    const int kind = std::clamp(failure->kind, 0, static_cast<int>(Failure::Kind::kDevice));
    run_.faults.fail(Failure{failure->cause, static_cast<Failure::Kind>(kind)}, failure->node);
  }
  for (const int node : reply.tainted) run_.faults.taint(node);
  if (reply.all_tainted) run_.faults.taint_all();
  for (size_t i = 0; i < reply.clobbered.size(); ++i) {
    if (reply.clobbered[i]) run_.inputs.clobbered[i] = true;
  }
  Workers& workers = *run_.hardware->workers();
  for (int i = 0; i < std::ssize(reply.kept); ++i) {
    if (reply.kept[i]) run_.values[plan.program.outputs[i]] = workers.remote_handle(rank, first_output_ + i);
  }
  auto theirs = reply.devices.begin();
  for (int device = 0; device < run_.cluster().size(); ++device) {
    if (run_.cluster().rank_of(device) != rank) continue;
    run_.tallies[device] = {theirs->flops, theirs->busy_seconds, theirs->bytes_from, theirs->unsplit};
    workers.note_peak(device, theirs->peak_bytes);
    // The clocks differ, so its run is taken to have begun when it was requested.
    for (size_t step = 0; step < plan.device_nodes[device].size(); ++step)
      run_.record.spans[plan.device_nodes[device][step]] = {sent_at_ + theirs->times[2 * step],
                                                            sent_at_ + theirs->times[2 * step + 1]};
    ++theirs;
  }
}

void RequestedRun::bind(RunState& run) {
  for (size_t i = 0; i < inputs.size(); ++i) run.values.set(run.plan().program.inputs[i], std::move(inputs[i]));
  inputs.clear();
  run.inputs.spared = request.spared;
  if (request.failed) run.faults.mark_failed();
  run.launch.flushes_denormals = request.flushes_denormals;
}

void RequestedRun::hand_back(RunState& run) {
  wire::RunReply reply{.tainted = run.faults.tainted(), .all_tainted = run.faults.is_all_tainted()};
  if (const FailureRef& failure = run.faults.failure())
    reply.failure = {failure->cause, static_cast<int>(failure->kind), run.faults.failed_node()};
  reply.clobbered.assign(run.inputs.clobbered.begin(), run.inputs.clobbered.end());
  std::vector<at::Tensor> outputs;
  for (const ValueId output : run.plan().program.outputs) {
    outputs.push_back(std::move(run.values[output]));
    reply.kept.push_back(outputs.back().defined());
  }
  run.values.clear();
  for (int device = 0; device < run.hardware->size(); ++device) {
    if (!run.hardware->is_local(device)) continue;
    const Tally& tally = run.tallies[device];
    reply.devices.push_back(
        {tally.flops, tally.busy_seconds, run.hardware->device(device).peak_bytes(), tally.bytes_from, tally.unsplit});
    for (const int node : run.plan().device_nodes[device]) {
      for (const double time : {run.record.spans[node].begin, run.record.spans[node].end})
        reply.devices.back().times.push_back(static_cast<float>(time));
    }
  }
  across_machines(run, [&] { done(std::move(outputs), std::move(reply)); });
}

}  // namespace tutti
