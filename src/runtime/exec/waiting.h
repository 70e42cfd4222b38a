// How a user's thread waits: in short slices, between which it can be interrupted, and with a deadline.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/StringUtil.h>

#include <chrono>
#include <string>

#include "runtime/host.h"

namespace tutti {

/// How often a wait looks for an interrupt or a stall.
inline constexpr std::chrono::duration<double> kWaitSlice{0.05};

enum class Waited : uint8_t { kDone, kProgress, kNothing };

/// Calls `slice`, which waits up to `kWaitSlice`, until it is done. After `timeout` seconds without progress, it throws
/// `DeviceError` with what `report` says.
inline void wait_with_timeout(double timeout, c10::function_ref<Waited()> slice,
                              c10::function_ref<std::string()> report) {
  // Counted in slices and not by the clock, so that a process that was suspended is not taken to have stalled.
  double stalled = 0;
  for (Waited waited = Waited::kProgress; waited != Waited::kDone;) {
    host().wait([&] { waited = slice(); });
    stalled = waited == Waited::kNothing ? stalled + kWaitSlice.count() : 0;
    if (stalled >= timeout) throw DeviceError(c10::str("no device has made progress for ", timeout, " s:", report()));
  }
}

}  // namespace tutti
