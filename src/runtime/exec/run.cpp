#include "runtime/exec/run.h"

#include <ATen/Context.h>

#include <algorithm>
#include <limits>

#include "runtime/exec/binding.h"
#include "runtime/exec/division.h"
#include "runtime/replay/capture_pass.h"

namespace tutti {

Run::Run(std::shared_ptr<const Program> program, Launch launch, std::shared_ptr<Hardware> hardware, Replays* replays)
    : state_(std::move(program), std::move(launch), std::move(hardware)),
      communicator_(state_.program ? make_communicator(state_) : nullptr),
      replays_(replays),
      watcher_(state_, communicator_.get()),
      is_drained_(state_.hardware->size()) {
  if (communicator_)
    runner_ = (state_.cluster().shared_memory ? make_core_runner : make_stream_runner)(state_, *communicator_);
}

void Run::bind() {
  bound_at_ = Clock::now();
  if (launch().assignment) {
    launch().assignment->bind(state_);
    for (const int node : state_.plan().host_nodes) runner_->run_node(node);
  } else {
    make_moves(state_);
    find_earlier_failures(state_);
    is_skipped_ = state_.faults.has_failed() || !state_.program;
    if (is_skipped_) return state_.faults.mark_failed();
    if (replays_ != nullptr) choice_ = replays_->choose(state_);
    state_.inputs.choose(launch(), state_.cluster(), choice_.captured != nullptr);
    bind_inputs(state_, [&](int node) { runner_->run_node(node); });
    if (replays_ != nullptr)
      follow_choice();
    else if (state_.hardware->uses_graphs() && state_.cluster().is_one_machine_of_accelerators())
      state_.record.replay = "Not replayed from CUDA graphs, because tutti was built without CUDA's headers.";
  }
  communicator_->start_run();
}

void Run::follow_choice() {
  if (!replays_->confirm(state_, choice_)) {
    choice_ = {};
    is_void_ = true;
  } else if (choice_.way == Replays::Choice::Way::kCapture) {
    is_void_ = true;
  } else if (choice_.way == Replays::Choice::Way::kReplay) {
    state_.copy_targets = choice_.captured->places;
    replay_runner_.emplace(state_, *communicator_, *choice_.captured);
    for (const CapturedDevice& device : choice_.captured->devices)
      replay_bytes_.push_back(device.input_bytes + device.pool_bytes);
  } else if (choice_.habits != nullptr) {
    state_.strides_seen = choice_.habits->strides;
  }
}

void Run::execute(int device) {
  std::call_once(bound_, [&] { bind(); });
  if (choice_.way == Replays::Choice::Way::kCapture) capture_device(state_, device, *choice_.habits, *choice_.captured);
  if (is_skipped_ || is_void_) return;
  if (replay_runner_) return replay_runner_->run_device(device);
  if (!state_.hardware->device(device).stream()) at::globalContext().setFlushDenormal(launch().flushes_denormals);
  runner_->run_device(device);
}

void Run::execute_alone() {
  state_.hardware->device(0).run_as_worker([&] {
    bind();
    if (is_skipped_) return;
    for (const Node& node : state_.plan().program.nodes) {
      if (node.device != kHost) state_.hardware->device(node.device).visit([&] { runner_->take_step(node.device); });
    }
  });
}

bool Run::seal() {
  // Whoever reads an offloaded output takes it to be complete, and a second run would need its own pinned memory.
  if (!runs_overlap(state_.cluster()) || is_skipped_ || state_.plan().config.memory.offloads) return false;
  state_.settle_checks();
  is_sealed_ = !needs_recovery();
  return is_sealed_;
}

bool Run::drain(double seconds, Clock::time_point previous_end) {
  begun_at_ = std::max(bound_at_, previous_end);
  bool is_over = true;
  for (int device = 0; device < std::ssize(is_drained_); ++device) {
    const Progress::Lane& lane = state_.progress.lane(device);
    if (!lane.end || is_drained_[device]) continue;
    try {
      is_drained_[device] = lane.end.doze(is_over ? seconds : 0);
      is_drained_[device] ? read_clock(device) : state_.progress.note_sound_steps(device, lane.done);
    } catch (const std::exception& error) {
      state_.faults.lose_device(device, error);
      is_drained_[device] = true;
    }
    is_over = is_over && is_drained_[device];
  }
  return is_over;
}

void Run::read_clock(int device) {
  state_.tallies[device].busy_seconds = state_.timer->busy_seconds(device);
  if (launch().assignment) state_.timer->fill(device, state_.plan(), state_.cluster(), state_.record.spans);
}

bool Run::gives_way() {
  const FaultLog& faults = state_.faults;
  if (replays_ == nullptr || is_skipped_ || !faults.failure() || faults.is_abandoned() ||
      faults.failure()->kind == Failure::Kind::kDevice)
    return false;
  if (!replay_runner_) {
    if (faults.failure()->kind != Failure::Kind::kOutOfMemory) return false;
    replays_->note_out_of_memory(state_);
    if (!replays_->has_captures()) return false;
  }
  const bool can_run_again = has_kept_inputs() && !launch().is_rerun;
  if (can_run_again) state_.values.clear();
  replay_runner_ ? replays_->note_failure(state_) : replays_->drop_all(state_);
  return can_run_again;
}

std::shared_ptr<Run> Run::again() {
  state_.values.clear();
  const bool has_captured = choice_.way == Replays::Choice::Way::kCapture;
  if (has_captured) replays_->keep(state_);
  state_.launch.way = has_captured ? Launch::Way::kJustCaptured : Launch::Way::kPlain;
  auto next = std::make_shared<Run>(state_.whole, take_launch(), state_.hardware, replays_);
  next->state_.relocated = std::move(state_.relocated);
  return next;
}

void Run::conclude() {
  if (!is_skipped_) communicator_->finish_run();
  state_.settle_checks();
  state_.faults.report_losses(false);
}

std::vector<int> Run::short_of_memory() const {
  const FaultLog& faults = state_.faults;
  if (!runs_overlap(state_.cluster()) || !faults.failure() || faults.failure()->kind != Failure::Kind::kOutOfMemory)
    return {};
  if (is_skipped_ || launch().is_rerun || faults.is_abandoned() || faults.has_lost_device()) return {};
  std::vector<int> devices;
  for (int device = 0; device < state_.hardware->size(); ++device) {
    if (faults.ran_out(device)) devices.push_back(device);
  }
  return devices;
}

bool Run::has_kept_inputs() const {
  for (size_t input = 0; input < launch().inputs.size(); ++input) {
    if (!state_.inputs.is_intact(input)) return false;
  }
  return true;
}

Launch Run::give_back() {
  state_.values.clear();
  // Lasting tensors would otherwise be carved out of the large blocks of this plan, and keep them from being freed.
  empty_caches(*state_.hardware);
  ++state_.launch.retries;
  return take_launch();
}

/// Each has no tensors unless all were computed.
std::vector<Parts> Run::take_outputs() {
  const Plan& plan = state_.plan();
  std::vector<Parts> outputs;
  outputs.reserve(launch().outputs.size());
  for (const Sharding& sharding : state_.whole_plan().output_shardings) {
    const at::Tensor remote = state_.remote_outputs.empty() ? at::Tensor() : state_.remote_outputs[outputs.size()];
    outputs.push_back({sharding, std::vector(sharding.parts(), remote), state_.hardware});
  }
  for (size_t i = 0; i < plan.program.outputs.size(); ++i) {
    const auto [owner, part, device] = state_.program->output_places[i];
    const int maker = state_.program->makers[i];
    outputs[owner].tensors[part] = std::move(state_.values[plan.program.outputs[i]]);
    if (!is_sealed_ || device == kHost) continue;
    const bool has_own = maker >= 0 && !plan.steps[maker].deferred && state_.progress.events(maker).done;
    outputs[owner].computed.push_back(has_own ? state_.progress.events(maker).done : state_.progress.lane(device).end);
  }
  for (Parts& parts : outputs) {
    if (!std::ranges::all_of(parts.tensors, &at::Tensor::defined)) parts.tensors.clear();
  }
  state_.remote_inputs.clear();
  state_.remote_outputs.clear();
  state_.record.parameters = launch().weights();
  state_.values.clear();
  return outputs;
}

void Run::finish() {
  Launch& launch = state_.launch;
  if (launch.assignment) return launch.assignment->hand_back(state_);
  std::vector<Parts> made = take_outputs();
  launch.note_applied();
  for (size_t i = 0; i < made.size(); ++i) {
    if (is_sealed_) promised_.emplace_back(launch.outputs[i].buffer);
    if (replays_ != nullptr) replays_->loans().note(launch.outputs[i].buffer, made[i].tensors);
    launch.outputs[i].buffer->set(std::move(made[i]));
  }
  launch.inputs.clear();
  launch.outputs.clear();
  if (!is_sealed_) launch.sections.clear();
}

Remains Run::remains() {
  FaultLog& faults = state_.faults;
  Remains remains{.faults = faults.take_faults(),
                  .outputs = {},
                  .intact = {},
                  .is_final = faults.is_abandoned() || faults.has_lost_device()};
  if (faults.failure() && faults.failure()->kind == Failure::Kind::kDevice && !is_skipped_) {
    // A device or a link that has failed explains whatever else did.
    remains.faults = {{.failure = *faults.failure()}};
    remains.is_final = remains.is_final || launch().is_rerun;
  }
  for (size_t i = 0; i < launch().inputs.size(); ++i) remains.intact.push_back(state_.inputs.is_intact(i));
  if (!is_skipped_) {
    remains.outputs = take_outputs();
    const std::vector<bool> is_tainted = faults.tainted_outputs();
    for (size_t i = 0; i < is_tainted.size(); ++i) {
      if (is_tainted[i]) remains.outputs[i].tensors.clear();
    }
  }
  if (launch().is_rerun) state_.launch.inputs.clear();
  return remains;
}

void Run::retire(bool is_followed) {
  state_.record.seconds = std::chrono::duration<double>(Clock::now() - begun_at_).count();
  for (const std::weak_ptr<DistributedBuffer>& moved : state_.relocated) {
    if (const auto buffer = moved.lock(); buffer && !is_skipped_ && !state_.faults.has_lost_device())
      buffer->mark_computed();
  }
  if (!is_sealed_) return;
  state_.faults.report_losses(is_followed);
  const FailureRef& failure = state_.faults.failure();
  if (failure) launch().tell_all(std::make_shared<Notice>(failure));
  state_.launch.sections.clear();
  for (const std::weak_ptr<DistributedBuffer>& output : promised_) {
    if (const auto buffer = output.lock()) failure ? buffer->fail(failure) : buffer->mark_computed();
  }
}

bool Run::sees_lost_device() const {
  try {
    for (int device = 0; device < state_.hardware->size(); ++device) state_.progress.lane(device).end.passed();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

void Run::count(Stats& stats) const {
  ++stats.graphs_run;
  if (replay_runner_) ++stats.graphs_replayed;
  stats.control_seconds += state_.control_seconds;
  stats.control_bytes += state_.control_bytes;
  const Division* const division = program().division.get();
  const Forecast& forecast = state_.whole_plan().forecast;
  stats.host_peak_bytes = std::max(stats.host_peak_bytes, forecast.host_bytes + launch().held_on_host);
  for (size_t device = 0; device < state_.tallies.size(); ++device) {
    const Tally& tally = state_.tallies[device];
    stats.devices[device].flops += tally.flops;
    // The allocator takes a capture's pool for free memory.
    if (replay_runner_) {
      const int64_t held = launch().held.empty() ? 0 : launch().held[device];
      stats.devices[device].peak_bytes = std::max(stats.devices[device].peak_bytes, held + replay_bytes_[device]);
    }
    if (state_.plan().config.memory.offloads) {
      stats.devices[device].bytes_offloaded += forecast.devices[device].offloaded_bytes;
      stats.devices[device].bytes_fetched += forecast.devices[device].fetched_bytes;
    }
    stats.devices[device].busy_seconds += tally.busy_seconds;
    if (division != nullptr) stats.devices[device].bytes_sent += division->bytes_sent[device];
    for (size_t from = 0; division == nullptr && from < tally.bytes_from.size(); ++from)
      stats.devices[from].bytes_sent += tally.bytes_from[from];
    const Plan& plan = state_.hardware->is_local(static_cast<int>(device)) ? state_.plan() : state_.whole_plan();
    for (const int node : tally.unsplit) ++stats.unsplit_ops[plan.program.nodes[node].op.name()];
  }
}

TimedRecord Run::record() && {
  state_.record.plan = {state_.program, &state_.plan()};
  return {std::move(state_.record),     state_.faults.has_lost_device() ? nullptr : state_.timer,
          state_.seconds_at(bound_at_), program().division ? state_.whole : nullptr,
          state_.requested_at,          state_.submitted_at};
}

void TimedRecord::read_timer(const Cluster& cluster) {
  try {
    for (int device = 0; timer && device < cluster.size(); ++device)
      timer->fill(device, *record.plan, cluster, record.spans);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed since has lost its times
  }
}

StepRecord TimedRecord::complete(const Hardware& hardware) && {
  const Cluster& cluster = hardware.cluster();
  read_timer(cluster);
  if (divided) {
    record.plan = {divided, &divided->plan};
    record.spans =
        divided->division->all_spans(record.spans, record.plan->steps.size(), requested_at, *hardware.workers());
  }
  // Accelerators begin a run only once they are through with the one before.
  double first = std::numeric_limits<double>::max();
  for (const StepRecord::Span& span : record.spans) {
    if (span.end > span.begin) first = std::min(first, span.begin);
  }
  if (runs_overlap(cluster) && first < std::numeric_limits<double>::max()) origin = std::max(origin, first);
  for (StepRecord::Span& span : record.spans) {
    span = {span.begin - origin, span.end - origin};
    record.seconds = std::max(record.seconds, span.end);
  }
  return std::move(record);
}

}  // namespace tutti
