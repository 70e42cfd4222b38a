// What tests may do to `sim` and ask of it, as C functions that ctypes can call. Any thread may call any of them.
#pragma once

#include <cstdint>

namespace tutti::sim {

/// The first argument of `tutti_sim_inject`.
enum Injection : int32_t {
  /// The launch of a kernel or of a graph throws at once. The device is unharmed.
  kLaunchError = 0,
  /// A kernel fails as on a device-side assert: late, and for good.
  kLateError = 1,
  /// An allocation of device memory, which may be an op's result, throws `c10::OutOfMemoryError`.
  kOutOfMemory = 2,
  /// A kernel or a copy never completes.
  kStall = 3,
  /// As `kOutOfMemory`, and so does every later allocation until the next reset.
  kNoMoreMemory = 4,
  /// A kernel does what a capture does not allow.
  kCaptureError = 5,
};

/// Runs a generated kernel's text on the host: its second entry point if `finishes` is 1, and else its first.
using HostKernel = void (*)(int32_t finishes, uint32_t blocks, uint32_t threads, uint32_t lanes, const void* table);
/// Returns null if the text does not compile. Workers call it.
using HostCompiler = HostKernel (*)(const char* name, const char* source);

}  // namespace tutti::sim

#pragma GCC visibility push(default)
extern "C" {

/// Makes the `nth` occasion from now go wrong, on whichever device: 1 is the next, and 0 withdraws the injection.
/// Each kind has one slot. An unknown kind is ignored.
void tutti_sim_inject(int32_t kind, int64_t nth);
/// 1 while an injection has yet to happen, else 0.
int32_t tutti_sim_injection_pending();
/// Forgets injections, sticky errors and violations, and completes all work, stalled or not. Link faults, capacities,
/// live tensors and the other counters stay.
void tutti_sim_reset();

/// From now on generated kernels are compiled by this and checked at their first use, as on a GPU. Without one, sim
/// interprets their loops.
void tutti_sim_use_compiler(tutti::sim::HostCompiler compiler);

/// From now on each event's record and each wait for one is a line of this file: the thread, the device, the stream,
/// `record` or `wait`, and the event. That is all it takes to replay the order in which streams may run.
void tutti_sim_log_streams(const char* path);
/// Adds a line for the device's current stream, with `text` after the stream.
void tutti_sim_log(int32_t device, const char* text);
/// The next of the device's pooled streams, as a library would take it.
int64_t tutti_sim_take_stream(int32_t device);
/// From now on a pull is queued on a stream of its source's device, as a copy of PyTorch's is. That can deadlock.
void tutti_sim_push_copies();

/// Launches so far: one for each op that computes, be it a copy within a device. A `_foreach_` op is one if CUDA's
/// fast path takes its tensors, and otherwise one for each.
int64_t tutti_sim_kernels();
/// Those of the launches that were of this op, named as in `tutti_sim_ops`.
int64_t tutti_sim_launches(const char* op);
/// Copies so far between two devices, or between a device and the host, as by `item()`.
int64_t tutti_sim_copies();
/// Those of the copies that were not a plain memcpy.
int64_t tutti_sim_staged_copies();
/// Allocations so far that a device had no room for.
int64_t tutti_sim_refusals();
/// Unordered accesses found since the last reset.
int64_t tutti_sim_violations();
/// The ops that have reached a device, sorted, one a line, such as `aten::add.Tensor`. An op that CUDA too serves by
/// calling others appears as those. The text is valid until the calling thread asks again.
const char* tutti_sim_ops();
}
#pragma GCC visibility pop
