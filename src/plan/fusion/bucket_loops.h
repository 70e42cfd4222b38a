// Small buckets as loops, so that packing joins the kernel before a collective, and unpacking the kernel after it.
#pragma once

#include <optional>

#include "ir/loop.h"

namespace tutti {

/// None unless the node packs or unpacks a few vectors of one length. Its loads count its operands, and its stores its
/// results.
std::optional<Loop> loop_of_bucket(const Graph& program, const Node& node);

}  // namespace tutti
