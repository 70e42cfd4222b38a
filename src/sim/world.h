// All the shared state of the imitation, behind one lock that is held for bookkeeping only.
//
// Locks are taken in this order: one `Lane::running` or one pool's, the lock of pinned.cpp, the world's.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <array>
#include <condition_variable>
#include <cstddef>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "sim/clock.h"
#include "sim/control.h"
#include "sim/testing.h"

namespace tutti::sim {

using Bytes = std::span<std::byte>;

/// As on CUDA, a device has the default stream and a pool for each of two priorities.
inline constexpr int kPoolStreams = 32;
inline constexpr int kStreams = 1 + 2 * kPoolStreams;

/// The state of one stream. It lives for ever.
struct Lane {
  Lane(c10::Stream stream, size_t number) : stream(stream), number(number) {}
  Moment now() const { return {number, clock.at(number)}; }
  int device() const { return stream.device_index(); }

  const c10::Stream stream;
  const size_t number;
  /// Held while work is added, so that threads which share a stream compute in its order.
  std::mutex running;
  /// What its next piece of work comes after.
  Clock clock;
  /// The tick that it was last queried at, and how many more queries are told that it is not ready.
  uint64_t queried_at = 0;
  int refusals = 0;
};

/// A use of memory that may not have happened yet.
struct Access {
  Bytes bytes;
  bool writes = false;
  Moment moment;
  const char* op = "";
};

/// One allocation, on a device or pinned.
struct Block {
  c10::DataPtr memory;
  Bytes bytes;
  /// The stream that it was allocated on, or null if it is pinned host memory.
  const Lane* owner = nullptr;
  /// The streams that `recordDataPtrOnStream` has named.
  std::vector<const Lane*> announced;
  std::vector<Access> accesses;
};

/// A device-side assert.
struct Failure {
  std::string message;
  Moment moment;
  /// How many more launches succeed before the host notices.
  int grace = 0;
  bool noticed = false;
};

struct Device {
  std::array<Lane*, kStreams> lanes{};
  std::array<int, 2> next_in_pool{};
  int64_t capacity = 0;
  c10::CachingAllocator::Stat allocated;
  /// What the pools of captures hold and have not handed out.
  int64_t idle = 0;
  int64_t refused_allocations = 0;
  std::optional<Failure> failure;
  /// The first violation's message, or empty.
  std::string violation;
};

/// Reached through `Locked`, so every member is used under the lock.
struct World {
  Lane& lane(c10::Stream stream);
  /// The live block that holds the address, or null.
  const std::shared_ptr<Block>* find(const std::byte* address) const;
  /// Counts an occasion for an injection, and says whether it is the one.
  bool strikes(Injection kind);
  bool is_stalled(const Clock& clock) const;
  void write_log(c10::Stream stream, std::string_view what, uint64_t event = 0);

  /// Counts a violation, and keeps it for the device's next call.
  void violate(int device, const std::string& message);
  void raise_violation(int device) const;
  /// Throws the device's violation, or its failure if the host has noticed it.
  void raise_errors(int device) const;

  std::array<Device, kMaxDevices> devices;
  std::vector<std::unique_ptr<Lane>> lanes;
  std::map<const std::byte*, std::shared_ptr<Block>> blocks;
  /// What the host knows to be complete. All work that is issued comes after it.
  Clock host;
  std::vector<Moment> stalls;

  /// See `tutti_sim_log_streams`.
  std::ofstream log;
  uint64_t events = 0;

  std::vector<LinkFault> link_faults;
  int64_t graphs = 0;
  std::array<int64_t, kCaptureError + 1> countdowns{};
  bool is_out_of_memory = false;
  int64_t kernels = 0;
  int64_t copies = 0;
  int64_t staged_copies = 0;
  int64_t violations = 0;
  uint64_t queries = 0;
  std::set<std::string, std::less<>> ops;
  /// Of kernels, by names that live for ever.
  std::map<std::string_view, int64_t> launches;
};

/// Holds the world's lock. Compute nothing and drop no tensor meanwhile: a deleter takes the lock too.
class Locked {
 public:
  Locked();
  World* operator->() const { return &world_; }
  World& operator*() const { return world_; }

  /// Sleeps, without the lock, until `wake_all` or for no reason.
  void sleep();
  void wake_all();

 private:
  std::unique_lock<std::mutex> lock_;
  World& world_;
};

/// Adds an op to those of `tutti_sim_ops`, and returns a copy of its name that lives for ever. Takes the lock.
const char* note_op(std::string_view name);

/// The index of a device of ours. Throws if there is no such device.
int checked_index(int64_t index);
/// "sim:1".
std::string name_of(int device);
/// "stream 3 of sim:1".
std::string name_of(const Lane& lane);

}  // namespace tutti::sim
