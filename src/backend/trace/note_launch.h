#pragma once

#include <span>

#include "backend/trace/tape.h"
#include "observe/journal.h"

namespace tutti {

/// Tells the journal what a launch holds, and why it happens.
inline void note_launch(std::span<const PendingOp> ops, const char* why) {
  Journal::Contents contents;
  for (const PendingOp& op : ops) {
    contents.backward = contents.backward || op.in_backward;
    for (const ValueRef& output : op.outputs) contents.update = contents.update || (output && output->is_update);
  }
  journal().launched(why, contents);
}

}  // namespace tutti
