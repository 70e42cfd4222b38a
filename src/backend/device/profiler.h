#pragma once

namespace tutti {

/// PyTorch's profiler asks the accelerator to time each op, and warns at every op if it cannot. An op on tutti is only
/// recorded when it is called, so the answer is always that it took no time there.
void register_profiler();

}  // namespace tutti
