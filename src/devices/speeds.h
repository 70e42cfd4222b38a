// Short benchmarks of devices and links, for the planner's cost model.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "cluster/cluster.h"
#include "devices/link.h"

namespace tutti {

/// What is measured of a device that computes on the host.
inline constexpr std::array kSpeedFields{&Speeds::matmul, &Speeds::convolution, &Speeds::attention, &Speeds::pass,
                                         &Speeds::cache,  &Speeds::memory,      &Speeds::op_seconds};

/// Measures such devices while all of them work, as in a step. Takes a few tenths of a second.
std::vector<Speeds> measure_devices(std::span<const std::shared_ptr<Device>> devices);

/// Whether other programs are using some of the usable cores. Keeps them all busy for a few hundredths of a second.
bool cores_are_busy();

/// `from` is null for the host.
LinkSpeed measure_link(const Link& link, Device* from);

}  // namespace tutti
