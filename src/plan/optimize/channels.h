// The order in which CPU devices keep images.
#pragma once

#include "cluster/cluster.h"
#include "ir/graph.h"

namespace tutti {

/// Gives the float images that convolutions make, and those that are computed from them, their channels last, so that
/// no layer has to reorder them. A value keeps its recorded order if one of its readers may rely on that.
void put_channels_last(Graph& program, const Cluster& cluster);

}  // namespace tutti
