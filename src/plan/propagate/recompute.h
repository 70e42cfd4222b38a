// Activation checkpointing: the backward pass computes activations again instead of keeping them.
#pragma once

#include "plan/propagate/propagate.h"

namespace tutti {

/// Divides each forward pass into about as many segments as each has layers. Only what passes between segments is kept,
/// and a segment runs again just before its backward pass. Random ops are pure, so the values are the same.
/// Only the first segments do, up to that `fraction` of the saved bytes.
Graph with_recomputation(const Analysis& analysis, double fraction);

}  // namespace tutti
