// What a language binding tells the engine, beyond the public API.
#pragma once

#include <string>
#include <vector>

#include "tutti/export.h"

namespace tutti {

/// An optimizer has stepped: launches all that is pending.
TUTTI_API void optimizer_stepped();

/// The program is ending: waits briefly for what was launched, and prints any error that was never read.
TUTTI_API void shut_down();

/// Starts the pool, but waits for none of its work.
TUTTI_API std::vector<std::string> device_names();

/// Whether the calling thread is running a backward pass.
TUTTI_API bool in_backward();

/// True in a forked child of a process whose pool had started.
TUTTI_API bool in_bad_fork();

}  // namespace tutti
