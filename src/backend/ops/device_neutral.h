#pragma once

namespace torch {
class Library;
}

namespace tutti {

/// Registers the ops that are recorded as tutti's own nodes, since each kind of device has its own best kernel for
/// them.
void register_device_neutral_ops(torch::Library& m);

}  // namespace tutti
