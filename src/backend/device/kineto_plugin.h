// Shows the devices' work in `torch.profiler`, as a lane for each device and an event for each op.
#pragma once

namespace tutti {

/// Does nothing if PyTorch was built without Kineto.
void register_kineto_plugin();

}  // namespace tutti
