// A machine that serves its devices to rank 0.
#pragma once

#include <memory>

#include "config/config.h"

namespace tutti {

class ProcessGroup;

/// Opens the devices and carries out rank 0's commands. Returns the status with which rank 0's program ended.
/// Throws `DeviceError` when the mesh is lost.
int serve(const std::shared_ptr<ProcessGroup>& process_group, const Config& config);

}  // namespace tutti
