#include "sim/streams.h"

#include <c10/util/Exception.h>

#include "sim/capture.h"
#include "sim/order.h"
#include "sim/pinned.h"

namespace tutti::sim {
namespace {

/// How many launches succeed after a device-side assert.
constexpr int kGraceLaunches = 2;

thread_local int this_device = 0;
thread_local std::array<c10::StreamId, kMaxDevices> these_streams{};

c10::Stream make_stream(int device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, static_cast<c10::DeviceIndex>(device)), id);
}

Lane& lane_of(c10::Stream stream) { return Locked()->lane(stream); }

int next_refusals(World& world) { return 1 + static_cast<int>(world.queries++ % 2); }

/// Asking a device about its work is how the host finds that it has failed. One that waits for failed work fails too.
void notice_errors(World& world, int device, const Clock& clock) {
  std::optional<Failure>& failure = world.devices[device].failure;
  for (const Device& other : world.devices) {
    if (!failure && other.failure && clock.covers(other.failure->moment)) failure = other.failure;
  }
  if (failure) failure->noticed = true;
  world.raise_errors(device);
}

bool is_ready(World& world, int device, const Clock& clock, int& refusals) {
  notice_errors(world, device, clock);
  if (world.is_stalled(clock)) return false;
  if (refusals == 0 || world.host.covers(clock)) return true;
  --refusals;
  return false;
}

void learn(int device, const Clock& clock) {
  complete_on_host(clock);
  Locked()->raise_violation(device);
}

void wait_on_host(int device, const Clock& clock) {
  refuse_in_capture("waiting for a device");
  {
    Locked world;
    notice_errors(*world, device, clock);
    while (world->is_stalled(clock)) world.sleep();
  }
  learn(device, clock);
}

Clock all_work_of(const World& world, int device) {
  Clock clock;
  for (const Lane* lane : world.devices[device].lanes) {
    if (lane != nullptr) clock.include(lane->clock);
  }
  return clock;
}

}  // namespace

int current_device() { return this_device; }

void set_current_device(int device) { this_device = checked_index(device); }

c10::Stream current_stream(int device) { return make_stream(device, these_streams[checked_index(device)]); }

void set_current_stream(c10::Stream stream) { these_streams[checked_index(stream.device_index())] = stream.id(); }

int index_of(c10::Device device) {
  TORCH_CHECK(device.type() == kType, "sim: ", device, " is not one of its devices");
  return device.has_index() ? checked_index(device.index()) : this_device;
}

c10::Stream default_stream(int device) { return make_stream(checked_index(device), 0); }

c10::Stream pooled_stream(int device, bool high_priority) {
  const Locked world;
  const int pool = high_priority ? 1 : 0;
  int& next = world->devices[checked_index(device)].next_in_pool[pool];
  return make_stream(device, 1 + pool * kPoolStreams + std::exchange(next, (next + 1) % kPoolStreams));
}

void record(Event& event, c10::Stream stream) {
  refuse_in_capture("recording an event");
  const Locked world;
  const Lane& lane = world->lane(stream);
  world->raise_errors(lane.device());
  event = {lane.device(), lane.clock, next_refusals(*world), std::chrono::steady_clock::now(), ++world->events};
  world->write_log(stream, "record", event.number);
}

void wait(c10::Stream stream, const Event& event) {
  refuse_in_capture("waiting for an event");
  Lane& lane = lane_of(stream);
  const std::scoped_lock running(lane.running);
  const Locked world;
  world->raise_errors(lane.device());
  world->write_log(stream, "wait", event.number);
  if (lane.clock.covers(event.clock) || world->host.covers(event.clock)) return;
  lane.clock.include(event.clock);
  // The wait takes a tick, so that whoever comes after a moment comes after all that its stream had waited for.
  lane.clock.include(Moment{lane.number, lane.now().tick + 1});
}

bool query(Event& event) {
  refuse_in_capture("asking about an event");
  Event ready;
  {
    const Locked world;
    if (!is_ready(*world, event.device, event.clock, event.refusals)) return false;
    ready = event;
  }
  learn(ready.device, ready.clock);
  return true;
}

bool query(c10::Stream stream) {
  refuse_in_capture("asking about a stream");
  Clock clock;
  {
    const Locked world;
    Lane& lane = world->lane(stream);
    if (std::exchange(lane.queried_at, lane.now().tick) != lane.now().tick) lane.refusals = next_refusals(*world);
    if (!is_ready(*world, lane.device(), lane.clock, lane.refusals)) return false;
    clock = lane.clock;
  }
  learn(stream.device_index(), clock);
  return true;
}

void synchronize(const Event& event) {
  const Event copy = [&] {
    const Locked world;
    return event;
  }();
  wait_on_host(copy.device, copy.clock);
}

void synchronize(c10::Stream stream) {
  const Clock clock = Locked()->lane(stream).clock;
  wait_on_host(stream.device_index(), clock);
}

void synchronize_device(int device) {
  const Clock clock = all_work_of(*Locked(), checked_index(device));
  wait_on_host(device, clock);
}

void sleep_while_stalled(int device) {
  Locked world;
  while (world->is_stalled(all_work_of(*world, device))) world.sleep();
}

Work::Work(Kind kind, const char* op, int device, std::span<const Use> uses)
    : lane_(lane_of(current_stream(device))), running_(lane_.running) {
  // CUDA would keep a copy from pinned memory, and read that memory again at each launch.
  if (kind == Kind::kCopy || StreamCapture::on(device) != nullptr) refuse_in_capture("a copy between two memories");
  const Locked world;
  if (std::optional<Failure>& failure = world->devices[device].failure; failure && !failure->noticed) {
    failure->noticed = failure->grace-- == 0;
  }
  world->raise_errors(device);
  const bool is_kernel = kind == Kind::kKernel;
  TORCH_CHECK(!(is_kernel && !in_graph() && world->strikes(kLaunchError)), "sim: injected launch failure on ",
              name_of(device));

  moment_ = {lane_.number, lane_.now().tick + 1};
  try {
    for (const Use& use : uses) check_access(*world, lane_, {use.bytes, use.writes, moment_, op});
  } catch (...) {
    // The accesses that were noted before the violation must have a moment that can pass.
    lane_.clock.include(moment_);
    throw;
  }
  ++(is_kernel ? world->kernels : world->copies);
  if (is_kernel) ++world->launches[op];
  if (world->strikes(kStall)) world->stalls.push_back(moment_);
  if (is_kernel && world->strikes(kLateError)) fail(*world, "injected");
}

Work::~Work() {
  const Locked world;
  lane_.clock.include(moment_);
}

void Work::stall() { Locked()->stalls.push_back(moment_); }

void Work::fail(const std::string& reason) { fail(*Locked(), reason); }

void Work::fail(World& world, const std::string& reason) {
  failed_ = true;
  std::optional<Failure>& failure = world.devices[device()].failure;
  if (failure) return;
  failure = {"sim: device-side assert triggered on " + name_of(device()) + ": " + reason, moment_, kGraceLaunches};
}

}  // namespace tutti::sim
