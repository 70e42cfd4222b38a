// How messages name a plan's nodes.
#pragma once

#include <string>

#include "devices/hardware.h"
#include "plan/plan.h"

namespace tutti {

/// `aten::mm on cuda:1`, or `the copy of f32[8] from cuda:0 to cuda:1`.
std::string describe_node(const Plan& plan, const Hardware& hardware, int node);

/// Of a copy's part that comes over one link.
std::string describe_copy(const Plan& plan, const Hardware& hardware, int node, int sender);

/// `one of the 3 ops from aten::mm to aten::relu`, of a device's steps from `first` to `last`.
std::string describe_steps(const Plan& plan, int device, int first, int last);

}  // namespace tutti
