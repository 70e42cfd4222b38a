// Copies to and from pinned memory, which the host can see before they are complete. Any thread may call these,
// without the world's lock.
#pragma once

#include "sim/streams.h"
#include "sim/world.h"

namespace tutti::sim {

bool is_pinned(const void* address);

/// Does the copy that `work` stands for. If `pinned` changes before the host has learnt that the copy is complete,
/// that is a violation. The memory is kept until then, even if it is freed.
void copy_from_pinned(const Work& work, Bytes device, Bytes pinned);

/// Does the copy that `work` stands for. Until the host has learnt that it is complete, `pinned` holds poison, though
/// not for copies that are ordered after this one.
void copy_to_pinned(const Work& work, Bytes pinned, Bytes device);

/// Lets the host know that all work up to `clock` is complete, and finishes the copies among it.
void complete_on_host(const Clock& clock);

/// Lets the host know that all work is over, with no checks, and then calls `also` under the same locks. The copies of
/// devices that have failed never arrive.
void complete_everything(void (*also)(World&));

}  // namespace tutti::sim
