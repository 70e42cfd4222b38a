#include "sim/world.h"

#include <c10/util/Exception.h>
#include <pthread.h>

#include <algorithm>
#include <thread>

namespace tutti::sim {
namespace {

/// cudaErrorAssert.
constexpr int32_t kAssertCode = 710;

struct Shared {
  std::mutex mutex;
  std::condition_variable changed;
  World world;
};

/// Never destroyed: at exit, threads may still be asleep on a stall, and tensors may still be freed.
Shared& shared() {
  static Shared* const instance = [] {
    // A forked child frees tensors, so it must not inherit the lock from a thread that it lacks.
    const auto unlock = [] { shared().mutex.unlock(); };
    pthread_atfork([] { shared().mutex.lock(); }, unlock, unlock);
    return new Shared;
  }();
  return *instance;
}

}  // namespace

Lane& World::lane(c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kType && stream.id() >= 0 && stream.id() < kStreams, "sim: ", stream,
              " is not one of its streams");
  Lane*& lane = devices[checked_index(stream.device_index())].lanes[stream.id()];
  if (lane == nullptr) lane = lanes.emplace_back(std::make_unique<Lane>(stream, lanes.size())).get();
  return *lane;
}

const std::shared_ptr<Block>* World::find(const std::byte* address) const {
  const auto after = blocks.upper_bound(address);
  if (after == blocks.begin()) return nullptr;
  const std::shared_ptr<Block>& block = std::prev(after)->second;
  return address < block->bytes.data() + block->bytes.size() ? &block : nullptr;
}

bool World::strikes(Injection kind) {
  if (countdowns[kind] <= 0) return false;
  return --countdowns[kind] == 0;
}

void World::write_log(c10::Stream stream, std::string_view what, uint64_t event) {
  if (!log.is_open()) return;
  log << std::this_thread::get_id() << ' ' << int{stream.device_index()} << ' ' << stream.id() << ' ' << what;
  if (event > 0) log << ' ' << event;
  log << '\n' << std::flush;
}

bool World::is_stalled(const Clock& clock) const {
  return std::any_of(stalls.begin(), stalls.end(), [&](Moment stall) { return clock.covers(stall); });
}

void World::violate(int device, const std::string& message) {
  ++violations;
  if (devices[device].violation.empty()) devices[device].violation = "sim: unordered " + message;
}

void World::raise_violation(int device) const {
  TORCH_CHECK(devices[device].violation.empty(), devices[device].violation);
}

void World::raise_errors(int device) const {
  raise_violation(device);
  // Like CUDA's error, it doesn't say which op failed.
  if (const std::optional<Failure>& failure = devices[device].failure; failure && failure->noticed) {
    throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, kAssertCode, failure->message);
  }
}

Locked::Locked() : lock_(shared().mutex), world_(shared().world) {}

void Locked::sleep() { shared().changed.wait(lock_); }  // NOLINT(bugprone-spuriously-wake-up-functions): callers loop

void Locked::wake_all() { shared().changed.notify_all(); }

const char* note_op(std::string_view name) {
  const Locked world;
  auto found = world->ops.find(name);
  if (found == world->ops.end()) found = world->ops.emplace(name).first;
  return found->c_str();
}

int checked_index(int64_t index) {
  TORCH_CHECK(index >= 0 && index < kMaxDevices, "sim: invalid device ordinal ", index, "; there are ", kMaxDevices);
  return static_cast<int>(index);
}

std::string name_of(int device) { return "sim:" + std::to_string(device); }

std::string name_of(const Lane& lane) {
  return "stream " + std::to_string(lane.stream.id()) + " of " + name_of(lane.device());
}

}  // namespace tutti::sim
