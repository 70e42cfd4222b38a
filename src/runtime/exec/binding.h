// How a run takes its launch's inputs.
#pragma once

#include <c10/util/FunctionRef.h>

#include "runtime/exec/run_state.h"

namespace tutti {

/// Carries out the launch's moves. A value that cannot move stays where it is. No worker may be queueing anything.
void make_moves(RunState& run);

/// Reports what earlier errors have left among the inputs, or of the launch's steps.
void find_earlier_failures(RunState& run);

/// Brings each input to where the plan wants it, and puts its tensors in the table. `run_node` makes the host's views.
/// No worker may be queueing anything meanwhile.
void bind_inputs(RunState& run, c10::function_ref<void(int)> run_node);

/// Binds one of the program's inputs to the rows of a batch that this machine's devices need.
void load_input(RunState& run, const wire::Recipe& recipe, size_t part);

}  // namespace tutti
