#pragma once

#include <c10/core/Device.h>

namespace tutti {

/// Makes "tutti" a device of PyTorch's: its name, allocator, guard and hooks. Touches no hardware.
void register_device_type();

/// Throws for `tutti:1` and beyond.
void check_device(c10::Device device);

}  // namespace tutti
