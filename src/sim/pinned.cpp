#include "sim/pinned.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>

#include "sim/memory.h"
#include "sim/order.h"

namespace tutti::sim {
namespace {

/// A copy that the host doesn't know to be complete.
struct Flight {
  Moment moment;
  int device = 0;
  Bytes pinned;
  std::shared_ptr<Block> block;
  /// What a copy to the host will deliver. A copy from the host has none, and the hash of its source instead.
  std::vector<std::byte> delivery;
  size_t hash = 0;

  bool to_host() const { return !delivery.empty(); }
};

/// In the order of issue. The lock is held until a delivery is made, so a thread that finds the host already knowing
/// of a copy also finds its data.
struct Flights {
  std::mutex mutex;
  std::vector<Flight> list;
};

Flights& flights() {
  static auto* const instance = new Flights;
  return *instance;
}

size_t hash_of(Bytes bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

Flight begin(const Work& work, Bytes pinned) {
  return {work.moment(), work.device(), pinned, *Locked()->find(pinned.data()), {}, 0};
}

void deliver(const Flight& flight) { std::memcpy(flight.pinned.data(), flight.delivery.data(), flight.pinned.size()); }

void check_source(const Flight& flight) {
  if (hash_of(flight.pinned) == flight.hash) return;
  const Locked world;
  world->violate(flight.device, "write by the host to pinned memory: it does not wait for the read by aten::copy_ on " +
                                    name_of(*world->lanes[flight.moment.lane]));
}

/// Gives `device`, a copy of `pinned`, the part of it that an earlier flight has yet to deliver.
void overlay(Bytes device, Bytes pinned, const Flight& earlier) {
  const std::byte* first = std::max(pinned.data(), earlier.pinned.data());
  const std::byte* last = std::min(pinned.data() + pinned.size(), earlier.pinned.data() + earlier.pinned.size());
  std::memcpy(device.data() + (first - pinned.data()), earlier.delivery.data() + (first - earlier.pinned.data()),
              last - first);
}

}  // namespace

bool is_pinned(const void* address) {
  const Locked world;
  const std::shared_ptr<Block>* block = world->find(static_cast<const std::byte*>(address));
  return block != nullptr && (*block)->owner == nullptr;
}

void copy_from_pinned(const Work& work, Bytes device, Bytes pinned) {
  auto& [mutex, list] = flights();
  const auto is_arriving = [&](const Flight& earlier) { return earlier.to_host() && overlap(earlier.pinned, pinned); };
  if (const std::scoped_lock lock(mutex); std::any_of(list.begin(), list.end(), is_arriving)) {
    // A copy by way of the host, ordered by an event. Its source is bound to change, so it isn't watched.
    std::memcpy(device.data(), pinned.data(), pinned.size());
    for (const Flight& earlier : list) {
      if (is_arriving(earlier)) overlay(device, pinned, earlier);
    }
    return;
  }
  std::memcpy(device.data(), pinned.data(), pinned.size());
  Flight flight = begin(work, pinned);
  flight.hash = hash_of(device);
  const std::scoped_lock lock(mutex);
  list.push_back(std::move(flight));
}

void copy_to_pinned(const Work& work, Bytes pinned, Bytes device) {
  Flight flight = begin(work, pinned);
  flight.delivery.assign(device.begin(), device.end());
  auto& [mutex, list] = flights();
  const std::scoped_lock lock(mutex);
  // The ordering check has found that this copy comes after those that read the buffer, so it may change their source.
  std::erase_if(list, [&](const Flight& earlier) {
    if (earlier.to_host() || !overlap(earlier.pinned, pinned)) return false;
    check_source(earlier);
    return true;
  });
  poison(pinned);
  list.push_back(std::move(flight));
}

void complete_on_host(const Clock& clock) {
  auto& [mutex, list] = flights();
  const std::scoped_lock lock(mutex);
  std::erase_if(list, [&](const Flight& flight) {
    if (!clock.covers(flight.moment)) return false;
    flight.to_host() ? deliver(flight) : check_source(flight);
    return true;
  });
  Locked()->host.include(clock);
}

void complete_everything(void (*also)(World&)) {
  auto& [mutex, list] = flights();
  const std::scoped_lock lock(mutex);
  Locked world;
  for (const auto& lane : world->lanes) world->host.include(lane->clock);
  std::erase_if(list, [&](const Flight& flight) {
    if (!world->host.covers(flight.moment)) return false;
    if (flight.to_host() && !world->devices[flight.device].failure) deliver(flight);
    return true;
  });
  also(*world);
  world.wake_all();
}

}  // namespace tutti::sim
