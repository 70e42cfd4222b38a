// Which loops one kernel can run, and in what order it walks their dimensions.
#pragma once

#include <optional>

#include "ir/loop.h"

namespace tutti {

/// Orders the dimensions as the loop's largest tensor has them in memory, rows before columns, and sets `outer`. False
/// if no kernel has its shape, or if that kernel would be slower than two.
bool arrange(Loop& loop, const Graph& program);

/// One loop that does the work of both, and in which `later` takes what it reads of `earlier` from registers. None if
/// they share no tensor that says how their dimensions correspond, or if `arrange` refuses.
std::optional<Loop> merged(const Loop& earlier, const Loop& later, const Graph& program);

}  // namespace tutti
