// Arithmetic on the accesses of loops: splitting dimensions, seeing through views, and putting one loop into another.
#pragma once

#include <optional>
#include <vector>

#include "ir/loop.h"

namespace tutti {

/// Splits the loop's dimensions until `access`, which is one of its own, walks with each of them along only one
/// dimension of a tensor of this shape. False if their sizes don't allow it.
bool fit_to_shape(Loop& loop, const Access& access, const Shape& shape);

/// Whether `look_through` knows the node.
bool is_transparent_view(const Node& node);

/// Makes a load of the view's result a load of its operand. False, with the load as it was, if no strides can do that.
bool look_through(Loop& loop, TypedTerm& load, const Graph& program, const Node& view);

/// Two accesses to one tensor, one of each loop, say which dimensions of the loops are the same. This splits dimensions
/// as needed, and gives for each of the host's the guest's, or -1. None unless all of the guest's are among them.
std::optional<std::vector<int>> align(Loop& host, const Access& in_host, Loop& guest, const Access& in_guest);

/// Appends the guest's terms to the host's, and returns the guest's stores as the host would make them.
std::vector<Store> graft(Loop& host, Loop guest, const std::vector<int>& dims);

}  // namespace tutti
