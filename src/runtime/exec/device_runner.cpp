#include "runtime/exec/device_runner.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <optional>

#include "ir/collective.h"

namespace tutti {
namespace {

class CoreRunner final : public DeviceRunner {
 public:
  using DeviceRunner::DeviceRunner;

  /// A device that the plan leaves out stays out.
  void run_device(int device) override {
    const std::vector<int>& nodes = run_.plan().device_nodes[device];
    if (nodes.empty()) return;
    const int working = run_.program->working_devices;
    kernels::WorkStealingPool& work_pool = run_.progress.work_pool();
    std::optional<kernels::WorkStealingPool::Membership> membership;
    if (working > 1) membership.emplace(work_pool);
    while (run_.progress.lane(device).done < std::ssize(nodes)) take_step(device);
    ++finished_;
    work_pool.wake();
    work_pool.help_until([&] { return finished_ == working; });
  }

 private:
  void run_step(int device, int position) override { run_node(run_.plan().device_nodes[device][position]); }

  std::atomic<int> finished_ = 0;
};

class StreamRunner final : public DeviceRunner {
 public:
  StreamRunner(RunState& run, Communicator& communicator)
      : DeviceRunner(run, communicator), makes_result_(run.program->kernels.size()), kernels_(run.hardware->size()) {
    if (runs_overlap(run.cluster())) find_results();
  }

  void run_device(int device) override {
    Progress::Lane& lane = run_.progress.lane(device);
    communicator_.begin(device);
    while (lane.done < std::ssize(run_.plan().device_nodes[device])) take_step(device);
    communicator_.end(device);
    try {
      const Device& own = run_.hardware->device(device);
      for (const int copy : run_.plan().unawaited[device]) own.await(run_.progress.events(copy).done);
      lane.end = own.record_event();
      lane.queued_at = Progress::Clock::now();
      lane.has_end = true;
    } catch (const std::exception& error) {
      run_.faults.lose_device(device, error);
    }
  }

 private:
  /// A stream gets an event at least this often, so that a stall or a late error can be placed.
  static constexpr int kKernelsBetweenEvents = 16;
  /// How often its worker looks which of them have been passed.
  static constexpr int kKernelsBetweenLooks = 4;

  /// A loss is ready after the node that makes it. Gradients and updates are seldom read, and share the run's last
  /// event.
  void find_results() {
    auto maker = run_.program->makers.begin();
    for (size_t i = 0; i < run_.launch.outputs.size(); ++i) {
      for (size_t part = 0; part < run_.plan().output_shardings[i].parts(); ++part, ++maker) {
        if (*maker < 0 || run_.launch.outputs[i].is_update || run_.plan().steps[*maker].deferred) continue;
        if (!run_.node(*maker).origin.backward) makes_result_[*maker] = true;
      }
    }
  }

  void run_step(int device, int position) override {
    const int index = run_.plan().device_nodes[device][position];
    const Node& node = run_.node(index);
    const Step& step = run_.plan().steps[index];
    try {
      if (is_copy(node)) return run_node(index);
      const Device& own = run_.hardware->device(device);
      for (const int copy : step.events) own.await(run_.progress.events(copy).done);
      run_node(index);
      const bool computes = node.work != Work::kNone && !step.deferred;
      const int count = computes ? kernels_[device]++ : 0;
      // After a failure, an event also shows at once whether the device is lost.
      if (step.records_event || run_.faults.has_failed() || makes_result_[index] ||
          (computes && count % kKernelsBetweenEvents == 0))
        run_.progress.events(index).done = own.record_event();
      if (computes && count % kKernelsBetweenLooks == 0)
        run_.progress.note_sound_steps(device, position - kKernelsBetweenEvents);
    } catch (const std::exception& error) {
      run_.faults.lose_device(device, error);
    }
  }

  /// For each node, whether it makes a result that a script may be waiting to read.
  std::vector<bool> makes_result_;
  /// For each device, how many of its steps have computed something.
  std::vector<int> kernels_;
};

}  // namespace

void DeviceRunner::take_step(int device) {
  Progress::Lane& lane = run_.progress.lane(device);
  const int position = lane.done.load(std::memory_order_relaxed);
  const int index = run_.plan().device_nodes[device][position];
  const Step& step = run_.plan().steps[index];
  communicator_.before_waits(index);
  for (const Step::Wait& until : step.waits) {
    if (run_.hardware->is_local(until.device))
      run_.progress.wait(device, until.device, [&] { return run_.progress.lane(until.device).done >= until.count; });
  }
  communicator_.before_step(index);
  const double begin = run_.seconds_at(Progress::Clock::now());
  run_step(device, position);
  communicator_.after_step(index, position);
  const double end = run_.seconds_at(Progress::Clock::now());
  // A commit's time is shown as that of the steps that it has done.
  run_.record.spans[index] = {run_.node(index).op == OpKind::kCommit ? end : begin, end};
  run_.tallies[device].busy_seconds += end - begin;
  ++lane.done;
  if (step.awaited) run_.progress.wake();
}

void DeviceRunner::run_node(int index) {
  const Node& node = run_.node(index);
  if (is_copy(node)) return communicator_.receive(index);
  c10::SmallVector<at::Tensor, 16> inputs;
  for (const ValueId input : node.inputs) inputs.push_back(run_.values.use(input));
  if (node.op == OpKind::kCommit) return committer_.commit(node.device);
  if (node.outputs.empty() || !std::ranges::all_of(inputs, &at::Tensor::defined)) return;
  if (run_.plan().steps[index].deferred && run_.faults.has_failed()) return;
  if (run_.faults.is_abandoned()) return run_.faults.fail(Failure{kGivenUp});
  try {
    run_kernel(index, {inputs.data(), inputs.size()});
  } catch (const std::exception& error) {
    run_.faults.fail_at(index, error);
  }
}

void DeviceRunner::run_kernel(int index, std::span<at::Tensor> inputs) {
  const Node& node = run_.node(index);
  const Step& step = run_.plan().steps[index];
  c10::SmallVector<at::Tensor, 8> outputs(node.outputs.size());
  if (run_.progress.has_events() && run_.inputs.overwrites_for_good(index)) run_.settle_checks();
  const bool keeps_inputs = run_.faults.has_failed();
  for (size_t i = 0; i < step.reuses.size(); ++i) {
    const int input = run_.inputs.input_under(step.reuses[i]);
    if (step.reuses[i].operand >= 0 && input != InputClaims::kSpared && (input < 0 || !keeps_inputs))
      outputs[i] = inputs[step.reuses[i].operand];
  }
  if (!keeps_inputs && !step.deferred) run_.inputs.note_overwritten(index);
  Device* const device = node.device == kHost ? nullptr : &run_.hardware->device(node.device);
  const Frame frame{device, inputs, {outputs.data(), outputs.size()}, run_.launch.numbers, run_.checks, index};
  step.deferred ? committer_.prepare(frame) : run_.program->kernels[index](frame);
  if (node.op == OpKind::kSend) communicator_.send(index, outputs.front());
  if (device != nullptr) run_.tallies[node.device].flops += node.flops;
  if (node.work == Work::kFallback) run_.tallies[node.device].unsplit.push_back(index);
  for (size_t i = 0; i < outputs.size(); ++i) run_.values.set(node.outputs[i], std::move(outputs[i]));
}

std::unique_ptr<DeviceRunner> make_core_runner(RunState& run, Communicator& communicator) {
  return std::make_unique<CoreRunner>(run, communicator);
}

std::unique_ptr<DeviceRunner> make_stream_runner(RunState& run, Communicator& communicator) {
  return std::make_unique<StreamRunner>(run, communicator);
}

}  // namespace tutti
