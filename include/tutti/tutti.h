// tutti makes all the devices of a machine one PyTorch device:
//
//   model->to(tutti::device());
//
// Any thread may call any of these. They throw `tutti::Error` or a class derived from it.
#pragma once

#include <c10/core/Device.h>

#include "tutti/error.h"
#include "tutti/export.h"
#include "tutti/settings.h"
#include "tutti/stats.h"

namespace tutti {

/// The device that stands for the whole pool. Once the library is loaded, `c10::Device("tutti")` names it too.
/// The pool starts when the first tensor is used.
TUTTI_API c10::Device device();

/// Changes the settings that are given, or none if one is invalid. Live tensors move to the new pool.
TUTTI_API void configure(const Settings& settings);

/// Runs what is pending, waits for it, and throws any deferred error.
TUTTI_API void synchronize();

/// Waits for what has been launched and returns its counts. Ops that are only recorded stay pending.
TUTTI_API Stats stats();

/// Waits for what has been launched and starts the counts again.
TUTTI_API void reset_stats();

}  // namespace tutti
