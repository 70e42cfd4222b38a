// Streams and events, and the work that is put on them. Any thread may call these, without the world's lock.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <mutex>
#include <span>
#include <string>

#include "sim/world.h"

namespace tutti::sim {

/// Each thread has a current device, and a current stream on every device.
int current_device();
void set_current_device(int device);
c10::Stream current_stream(int device);
void set_current_stream(c10::Stream stream);
/// A device with no index is the current one.
int index_of(c10::Device device);

c10::Stream default_stream(int device);
/// The pool's streams are handed out in turn, so the 33rd is the first again.
c10::Stream pooled_stream(int device, bool high_priority);

/// A place in a stream. The world's lock guards it.
struct Event {
  int device = 0;
  Clock clock;
  /// How many more queries are told that it is not ready.
  int refusals = 0;
  std::chrono::steady_clock::time_point time;
  /// Counts the records of all events.
  uint64_t number = 0;
};

void record(Event& event, c10::Stream stream);
/// Puts all later work of `stream` after the event.
void wait(c10::Stream stream, const Event& event);

/// False the first time or two, unless the host knows already, and always after a stall. The host learns what a true
/// answer says. These and `synchronize` throw the device's errors.
bool query(Event& event);
bool query(c10::Stream stream);

/// These sleep for as long as the work is stalled.
void synchronize(const Event& event);
void synchronize(c10::Stream stream);
void synchronize_device(int device);
/// Sleeps as `synchronize_device` does, but tells the host nothing: for calls that wait only on some occasions.
void sleep_while_stalled(int device);

/// Memory that a piece of work uses.
struct Use {
  Bytes bytes;
  bool writes = false;
};

/// One piece of work on the current stream of a device. The thread that makes it does the work while it lives, and
/// issues nothing else meanwhile. Events come to include the work when it ends, so nobody is ordered after work that
/// is half computed.
class Work {
 public:
  enum class Kind : uint8_t { kKernel, kCopy };

  /// Throws the device's errors, an injected one, or a violation. `op` must live for ever.
  Work(Kind kind, const char* op, int device, std::span<const Use> uses);
  ~Work();
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  Moment moment() const { return moment_; }
  int device() const { return lane_.device(); }
  bool failed() const { return failed_; }

  /// It never completes.
  void stall();
  /// It ends in a device-side assert.
  void fail(const std::string& reason);

 private:
  void fail(World& world, const std::string& reason);

  Lane& lane_;
  std::scoped_lock<std::mutex> running_;
  Moment moment_;
  bool failed_ = false;
};

}  // namespace tutti::sim
