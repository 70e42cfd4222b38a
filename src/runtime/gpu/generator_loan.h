// Seeds the kernels that take no generator, and draw from their device's default one.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace tutti {

/// Calls `launch` with the device's default generator at this seed and offset, and then gives the generator back as it
/// was. `launch` is expected to advance the offset by `draws`, and is called again if the user's own code has used or
/// seeded the generator meanwhile. Any thread may call it.
void with_generator_at(c10::Device device, uint64_t seed, uint64_t offset, uint64_t draws,
                       c10::function_ref<void()> launch);

}  // namespace tutti
