// The happens-before check. Call these with the world's lock held.
#pragma once

#include "sim/world.h"

namespace tutti::sim {

/// Notes an access by work on `lane`. It is a violation, which is thrown, if it conflicts with an access that neither
/// comes before that stream's next work nor is known to the host, or if the memory is not allocated.
void check_access(World& world, const Lane& lane, const Access& access);

/// The caching allocator would hand a freed block out again on its own stream, once the announced streams have got
/// this far. It is a violation, which is kept for the device's next call, if an access could come later.
void check_free(World& world, const Block& block);

inline bool overlap(Bytes a, Bytes b) { return a.data() < b.data() + b.size() && b.data() < a.data() + a.size(); }

}  // namespace tutti::sim
