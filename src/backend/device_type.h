#pragma once

namespace tutti {

/// Makes "tutti" a device of PyTorch's: its name, allocator, guard and hooks. Touches no hardware.
void register_device_type();

}  // namespace tutti
