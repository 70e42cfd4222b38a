#include "runtime/exec/binding.h"

#include <algorithm>
#include <optional>

#include "distributed/transport/process_group.h"
#include "observe/long_wait.h"
#include "runtime/data.h"
#include "runtime/exec/division.h"
#include "runtime/exec/state_mover.h"

namespace tutti {
namespace {

constexpr const char* kMovingState = "moving tensors to their devices";

Failure passed_on(const Failure& failure) {
  if (failure.is_old) return failure;
  return {.cause =
              "an earlier error left a tensor without a value, and it is still in use. Assign it a new one, or load a "
              "checkpoint. That error was: " +
              failure.cause,
          .is_old = true};
}

/// Reports what `work` throws as a failure to move that input.
void moving(RunState& run, size_t input, c10::function_ref<void(DistributedBuffer&)> work) {
  const std::shared_ptr<DistributedBuffer>& buffer = run.launch.inputs[input].buffer;
  try {
    run.progress.note_moving(buffer);
    work(*buffer);
  } catch (const std::exception& error) {
    const Sharding& sharding = run.whole_plan().input_shardings[input];
    Failure failure = Failure::of("moving a tensor of " + to_text(buffer->type()) + " to its place", error);
    if (!sharding.on_host()) failure = run.faults.blaming_memory(std::move(failure), sharding.devices());
    run.faults.fail({Fault::Kind::kMove, static_cast<int>(input), std::move(failure)});
  }
}

/// `first` and `end` are the range of its parts among the program's inputs.
void bind_input(RunState& run, size_t input, DistributedBuffer& buffer, size_t first, size_t end) {
  const Plan& plan = run.whole_plan();
  const std::vector<ValueId>& values = run.plan().program.inputs;
  std::vector<at::Tensor> tensors = buffer.parts(plan.input_shardings[input], run.hardware, plan.gathered[input]);
  if (const Division* division = run.whole->division.get(); division != nullptr && division->remote_parts[input] >= 0)
    run.remote_inputs[input] = tensors[division->remote_parts[input]];
  for (size_t i = first; i < end; ++i) {
    at::Tensor& part = tensors[run.program->input_places[i].part];
    if (!run.inputs.given[input] && !run.cluster().shared_memory) run.values.borrow(part);
    run.values.set(values[i], std::move(part));
  }
  if (run.inputs.given[input]) buffer.release();
}

void bind_where(RunState& run, bool on_host) {
  for (size_t i = 0, first = 0; i < run.launch.inputs.size(); ++i) {
    const size_t end = first + run.plan().input_shardings[i].parts();
    if (run.launch.request->problem.inputs[i].is_loaded) {
      if (on_host) load_input(run, *run.launch.inputs[i].buffer->recipe(), first);
    } else if (run.whole_plan().input_shardings[i].on_host() == on_host) {
      moving(run, i, [&](DistributedBuffer& buffer) { bind_input(run, i, buffer, first, end); });
    }
    first = end;
  }
}

/// What has no room to go straight to its devices waits on the host until all else has moved. If anything is misplaced,
/// `shown` is begun, since what is on the host has yet to be bound.
void move_misplaced(RunState& run, std::optional<LongWait>& shown) {
  std::vector<size_t> left;
  for (size_t i = 0; i < run.launch.inputs.size(); ++i) {
    const Sharding& to = run.whole_plan().input_shardings[i];
    if (run.launch.inputs[i].buffer->is_at(to, *run.hardware)) continue;
    if (!shown) shown.emplace(kMovingState);
    if (run.launch.inputs[i].buffer->sharding_on(*run.hardware).axes != to.axes) {
      left.push_back(i);
    } else if (to.offloaded) {
      moving(run, i, [&](DistributedBuffer& buffer) { buffer.parts(to, run.hardware, false); });
    }
  }
  if (left.empty()) return;
  StateMover mover(run.hardware, run.launch);
  while (!left.empty()) {
    const auto has_room = [&](size_t i) {
      return mover.can_move(*run.launch.inputs[i].buffer, run.whole_plan().input_shardings[i]);
    };
    const auto next =
        run.cluster().is_one_machine_of_accelerators() ? std::ranges::find_if(left, has_room) : left.end();
    const size_t input = next != left.end() ? *next : left.front();
    moving(run, input, [&](DistributedBuffer& buffer) {
      if (next == left.end()) return mover.evict(buffer);
      try {
        mover.move(buffer, run.whole_plan().input_shardings[input]);
      } catch (const c10::OutOfMemoryError&) {
        // The room was there, but not in one block.
        mover.evict(buffer);
      }
    });
    std::erase(left, input);
  }
}

}  // namespace

void load_input(RunState& run, const wire::Recipe& recipe, size_t part) {
  const ValueId value = run.plan().program.inputs[part];
  try {
    run.values.set(value, load_uploaded_rows(recipe, *run.program, value, run.launch.numbers));
  } catch (const std::exception& error) {
    Failure failure = Failure::of("loading a batch on " + label_of(run.hardware->rank()), error);
    run.faults.fail({Fault::Kind::kMove, run.program->input_of[value], std::move(failure)});
  }
}

void make_moves(RunState& run) {
  for (const auto& [buffer, to] : std::exchange(run.launch.moves, {})) {
    try {
      const LongWait shown(kMovingState);
      run.progress.note_moving(buffer);
      if (buffer->ready() && !buffer->snapshot().tensors.empty()) buffer->parts(to, run.hardware, false);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next run that reads it tries again
    }
  }
}

void find_earlier_failures(RunState& run) {
  for (int i = 0; i < std::ssize(run.launch.inputs); ++i) {
    const DistributedBuffer& buffer = *run.launch.inputs[i].buffer;
    if (const FailureRef failure = buffer.failure()) {
      run.faults.fail({Fault::Kind::kInput, i, passed_on(*failure)});
    } else if (const NoticeRef notice = buffer.staleness()) {
      run.faults.fail({Fault::Kind::kInput, i, *notice->failure, notice});
    }
  }
  for (int i = 0; i < std::ssize(run.launch.sections); ++i) {
    const auto& [section, is_unfinished_step] = run.launch.sections[i];
    if (section->is_dropped || (is_unfinished_step && section->author->has_news()))
      run.faults.fail({Fault::Kind::kStep, i, {"an error ended the optimizer's step that was making it."}});
  }
}

void bind_inputs(RunState& run, c10::function_ref<void(int)> run_node) {
  if (run.whole->division) run.remote_inputs.resize(run.launch.inputs.size());
  bind_where(run, true);
  for (const int node : run.plan().host_nodes) run_node(node);
  std::optional<LongWait> shown;
  if (!run.cluster().shared_memory) move_misplaced(run, shown);
  bind_where(run, false);
  run.progress.note_moving(nullptr);
}

}  // namespace tutti
