#include "distributed/transport/direct_links.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <future>
#include <map>
#include <ranges>
#include <thread>

#include "distributed/wire/validate.h"

namespace tutti {
namespace {

constexpr std::chrono::seconds kAbortPatience{2};

int rank_among(const std::vector<int>& devices, int device) {
  return static_cast<int>(std::ranges::lower_bound(devices, device) - devices.begin());
}

}  // namespace

std::vector<bool> DirectLinks::candidates(const Hardware& own, const DeviceTransports& transports) {
  std::vector<bool> able(own.size());
  for (int index = 0; index < own.size() && transports.make; ++index)
    able[index] = own.device(index).stream() && own.device(index).place().type() == transports.type;
  return able;
}

DirectLinks::DirectLinks(std::shared_ptr<const Hardware> own, int rank, wire::Connect command,
                         DeviceTransports transports)
    : own_(std::move(own)), command_(std::move(command)), transports_(std::move(transports)) {
  using Listed = wire::Connect::Member;
  const std::vector<bool> able = candidates(*own_, transports_);
  if (command_.members.size() > wire::kMostDevices || !std::ranges::is_sorted(command_.members, {}, &Listed::device) ||
      std::ranges::count(command_.members, rank, &Listed::rank) != std::ranges::count(able, true)) {
    wire::refuse("direct links do not match their devices");
  }
  std::vector<int> all;
  std::map<int, std::vector<int>> rails;
  std::map<int, int> counts;
  for (const auto [device, its_rank] : command_.members) {
    all.push_back(device);
    rails[counts[its_rank]++].push_back(device);
  }
  auto next = able.begin();
  for (const auto [index, its_rank] : command_.members) {
    if (its_rank != rank) continue;
    next = std::find(next, able.end(), true);
    Device& device = own_->device(static_cast<int>(next++ - able.begin()));
    members_.push_back({index, &device, new_stream(device).value(), {all}, {rails[static_cast<int>(members_.size())]}});
  }
}

void DirectLinks::make_backends(Member& member) {
  const auto make = [&](Team& team) {
    const std::string name = c10::str("direct-", command_.seed, "-", team.devices.front(), "-", team.devices.size());
    auto made = transports_.make(name, rank_among(team.devices, member.index), static_cast<int>(team.devices.size()));
    const std::scoped_lock lock(mutex_);
    team.transport = std::move(made);
    TORCH_CHECK(!is_aborted_, "it was given up");
  };
  make(member.all);
  const size_t rail = member.rail.devices.size();
  if (member.all.transport->has_collectives() && rail > 1 && rail < member.all.devices.size()) make(member.rail);
}

const DirectLinks::Member& DirectLinks::member_of(int device) const {
  return *std::ranges::find(members_, device, &Member::index);
}

bool DirectLinks::carries(const Routes::Leg& leg) const {
  const auto is_member = [&](int device) {
    return std::ranges::binary_search(command_.members, device, {}, &wire::Connect::Member::device);
  };
  return is_member(leg.device) && is_member(leg.messages.front().peer);
}

const DirectLinks::Team* DirectLinks::team_of(const Member& member, const Routes::Leg& leg) {
  for (const Team* team : {&member.rail, &member.all}) {
    if (team->transport && team->transport->has_collectives() && team->devices == leg.members) return team;
  }
  return nullptr;
}

bool DirectLinks::gathers(const Routes::Leg& leg) const {
  return leg.gathers && team_of(member_of(leg.device), leg) != nullptr;
}

Event DirectLinks::carry(const Routes::Leg& leg, const at::Tensor& source, const at::Tensor& result) const {
  const Member& member = member_of(leg.device);
  const Team* const team = team_of(member, leg);
  std::vector<DeviceTransport::Piece> pieces;
  for (const Routes::Message& message : leg.messages) {
    // Every member must call a collective, even with nothing to say.
    if (message.bytes == 0 && team == nullptr) continue;
    pieces.push_back({byte_range(message.sends ? source : result, message.offset, message.bytes),
                      rank_among((team != nullptr ? *team : member.all).devices, message.peer), message.sends});
  }
  if (pieces.empty()) return {};
  const auto all_of = [](const at::Tensor& dense) {
    return byte_range(dense, 0, static_cast<int64_t>(dense.nbytes()));
  };
  member.device->record_event().block(member.stream);
  const c10::StreamGuard current(member.stream);
  if (team == nullptr) {
    member.all.transport->exchange(pieces);
  } else if (leg.gathers) {
    team->transport->all_gather(all_of(result), all_of(source));
  } else {
    team->transport->all_to_all(pieces);
  }
  return Event::after(member.stream);
}

Event DirectLinks::after(int device, const Event& event) const {
  event.block(member_of(device).stream);
  return Event::after(member_of(device).stream);
}

std::optional<std::string> DirectLinks::failed_device() const {
  for (const auto& [device, backend] : backends()) {
    if (backend->has_failed()) return device->name();
  }
  return std::nullopt;
}

std::vector<std::pair<const Device*, DeviceTransport*>> DirectLinks::backends() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<const Device*, DeviceTransport*>> all;
  for (const Member& member : members_) {
    for (const Team* team : {&member.rail, &member.all}) {
      if (team->transport) all.emplace_back(member.device, team->transport.get());
    }
  }
  return all;
}

/// All at once, since one may wait for a kernel of another.
void DirectLinks::abort() {
  if (is_aborted_.exchange(true)) return;
  std::vector<std::future<void>> aborts;
  for (DeviceTransport* backend : backends() | std::views::values) {
    std::packaged_task<void()> task([self = shared_from_this(), backend] { backend->abort(); });
    aborts.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }
  const auto deadline = std::chrono::steady_clock::now() + kAbortPatience;
  for (const std::future<void>& each : aborts) each.wait_until(deadline);
}

}  // namespace tutti
