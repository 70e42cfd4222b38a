#include "distributed/execution/run_requests.h"

#include <algorithm>
#include <bit>
#include <ctime>

#include "distributed/execution/flags.h"
#include "distributed/transport/workers.h"
#include "distributed/wire/codec.h"
#include "distributed/wire/validate.h"
#include "runtime/exec/binding.h"
#include "runtime/exec/division.h"

namespace tutti {
namespace {

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

/// Zeros of two signs are equal, and give different results.
bool is_same(const Number& a, const Number& b) {
  const auto* real = std::get_if<double>(&a);
  return a == b && !std::holds_alternative<std::complex<double>>(a) &&
         (real == nullptr || std::bit_cast<uint64_t>(*real) == std::bit_cast<uint64_t>(std::get<double>(b)));
}

wire::RunRequest request_for(RunState& run, Division& division) {
  wire::RunRequest request{.given = run.inputs.given,
                           .spared = run.inputs.spared,
                           .first_output = run.hardware->workers()->reserve(std::ssize(division.output_ranks) + 1),
                           .failed = run.faults.has_failed(),
                           .flags = global_flags(),
                           .flushes_denormals = run.launch.flushes_denormals};
  const std::vector<Number>& numbers = run.launch.numbers;
  for (int slot = 0; slot < std::ssize(numbers); ++slot) {
    if (slot >= std::ssize(division.numbers) || !is_same(numbers[slot], division.numbers[slot]))
      request.numbers.push_back({slot, numbers[slot]});
  }
  division.numbers = numbers;
  for (int input = 0; input < std::ssize(run.remote_inputs); ++input) {
    const at::Tensor& remote = run.remote_inputs[input];
    request.inputs.push_back(remote.defined() ? Workers::handle_of(remote) : wire::kNoHandle);
    if (run.launch.request->problem.inputs[input].is_loaded)
      request.loads.push_back({input, *run.launch.inputs[input].buffer->recipe()});
  }
  return request;
}

void merge(RunState& run, const wire::RunReply& reply, const Division::Machine& machine) {
  const auto devices = std::ranges::equal_range(run.cluster().devices, machine.rank, {}, &Cluster::Device::rank);
  wire::validate(reply, run.whole_plan(), machine.nodes.size(), devices.size());
  if (const auto& failure = reply.failure) {
    const int kind = std::clamp(failure->kind, 0, static_cast<int>(Failure::Kind::kDevice));
    run.faults.fail_elsewhere({failure->cause, static_cast<Failure::Kind>(kind)},
                              failure->node < 0 ? -1 : machine.nodes[failure->node]);
  }
  for (const int node : reply.tainted) run.faults.taint_elsewhere(machine.nodes[node]);
  if (reply.all_tainted) run.faults.taint_all();
  for (size_t i = 0; i < reply.clobbered.size(); ++i) {
    if (reply.clobbered[i]) run.inputs.clobbered[i] = true;
  }
  auto device = static_cast<int>(devices.begin() - run.cluster().devices.begin());
  for (const wire::RunReply::Device& theirs : reply.devices) {
    Tally& tally = run.tallies[device];
    tally.flops = theirs.flops;
    tally.busy_seconds = theirs.busy_seconds;
    for (const int node : theirs.unsplit) tally.unsplit.push_back(machine.nodes[node]);
    run.hardware->workers()->note_peak(device++, theirs.peak_bytes);
  }
}

}  // namespace

void across_machines(RunState& run, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    run.faults.lose_machines(run.hardware->process_group()->lose(error));
  }
}

void request_run(RunState& run, Exchange& exchange) {
  Workers& workers = *run.hardware->workers();
  workers.process_group().check();
  Division& division = *run.whole->division;
  if (division.machines.size() == 1) return;
  const double start = thread_seconds();
  const int64_t bytes_before = workers.bytes_posted();
  run.requested_at = run.seconds_at(Progress::Clock::now());
  wire::RunRequest request = request_for(run, division);
  for (Division::Machine& machine : std::span(division.machines).subspan(1)) {
    if (!machine.name.defined()) {
      machine.name = workers.remote_handle(workers.reserve(1), machine.rank, machine.rank);
      exchange.hold(workers.post(machine.rank,
                                 wire::Define{Workers::handle_of(machine.name), std::exchange(machine.unsent, {})}));
    }
    request.plan = Workers::handle_of(machine.name);
    exchange.hold(workers.post(machine.rank, request));
  }
  run.control_bytes += workers.bytes_posted() - bytes_before;
  run.control_seconds += thread_seconds() - start;
  for (const auto& [first, last] : division.output_ranks) {
    const wire::Handle handle = request.first_output + std::ssize(run.remote_outputs);
    run.remote_outputs.push_back(last > 0 ? workers.remote_handle(handle, first, last) : at::Tensor());
  }
}

void merge_replies(RunState& run) {
  std::vector<at::Tensor> outputs = std::exchange(run.remote_outputs, {});
  const double start = thread_seconds();
  std::vector<bool> is_kept(outputs.size(), true);
  for (const Division::Machine& machine : std::span(run.whole->division->machines).subspan(1)) {
    const std::string bytes = run.hardware->process_group()->take(machine.rank, tags::kRunReply);
    const auto reply = wire::decode<wire::RunReply>(bytes);
    merge(run, reply, machine);
    for (size_t i = 0; i < is_kept.size(); ++i) is_kept[i] = is_kept[i] && reply.kept[i];
    run.control_bytes += std::ssize(bytes);
  }
  run.control_seconds += thread_seconds() - start;
  // Not before now, since a worker that is told to free an output must have it by then.
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!is_kept[i]) outputs[i].reset();
  }
  run.remote_outputs = std::move(outputs);
}

void RequestedRun::bind(RunState& run) {
  const std::vector<ValueId>& values = run.plan().program.inputs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto load =
        std::ranges::find(request.loads, run.program->input_places[i].owner, &wire::RunRequest::Load::input);
    load != request.loads.end() ? load_input(run, load->recipe, i) : run.values.set(values[i], std::move(inputs[i]));
  }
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
  reply.kept.assign(run.plan().output_shardings.size(), true);
  std::vector<at::Tensor> outputs;
  for (const ValueId output : run.plan().program.outputs) {
    if (!run.values[output].defined()) reply.kept[run.program->output_places[outputs.size()].owner] = false;
    outputs.push_back(std::move(run.values[output]));
  }
  run.values.clear();
  for (int device = 0; device < run.hardware->size(); ++device) {
    const Tally& tally = run.tallies[device];
    if (run.hardware->is_local(device))
      reply.devices.push_back(
          {tally.flops, tally.busy_seconds, run.hardware->device(device).peak_bytes(), tally.unsplit});
  }
  std::vector<float> times;
  for (const auto [begin, end] : run.record.spans)
    times.insert(times.end(), {static_cast<float>(begin), static_cast<float>(end)});
  across_machines(run, [&] { done(std::move(outputs), reply, std::move(times)); });
}

}  // namespace tutti
