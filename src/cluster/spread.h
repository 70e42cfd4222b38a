// A place for a tensor that no plan has read yet.
#pragma once

#include <optional>

#include "cluster/cluster.h"
#include "ir/sharding.h"

namespace tutti {

/// Shards in proportion to the devices' memory, along the first dimension that is long enough. None if there is none.
std::optional<Sharding> spread_over(const Cluster& cluster, const Type& type);

}  // namespace tutti
