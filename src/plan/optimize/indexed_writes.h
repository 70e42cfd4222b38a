// Lets a write by index change a large table in place.
#pragma once

#include "plan/plan.h"

namespace tutti {

/// An old value may be overwritten only when nothing can fail on its data any more. So where a program writes a few
/// elements of a large table, the indices of its writes and lookups get guards, which check them and come as early as
/// they can. Writes whose results nothing reads go last.
void prepare_indexed_writes(Graph& program);

/// It has guards, and can write over its first operand.
bool writes_in_place(const Node& node);

}  // namespace tutti
