#include "distributed/transport/direct_links.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <random>

#include "devices/message.h"
#include "distributed/wire/validate.h"

namespace tutti {
namespace {

constexpr int64_t kSmallWords = 8;
constexpr int64_t kLargeWords = int64_t{1} << 19;
/// A probe takes no more than this fraction of a device's memory.
constexpr int64_t kProbeFraction = 64;

at::Tensor words_of(uint64_t seed, int64_t count) {
  const at::Tensor words = at::detail::empty_cpu({count}, at::kLong);
  std::generate_n(static_cast<uint64_t*>(words.mutable_data_ptr()), count, std::mt19937_64(seed));
  return words;
}

}  // namespace

std::vector<bool> DirectLinks::candidates(const Hardware& own, const DeviceTransports& transports) {
  std::vector<bool> able(own.size());
  for (int index = 0; index < own.size() && transports.make; ++index)
    able[index] = own.device(index).stream() && own.device(index).place().type() == transports.type;
  return able;
}

DirectLinks::DirectLinks(std::shared_ptr<const Hardware> own, int rank, const wire::Connect& command,
                         const DeviceTransports& transports)
    : own_(std::move(own)),
      seed_(command.seed),
      large_words_(std::clamp(command.memory / kProbeFraction / 8, kSmallWords, kLargeWords)) {
  const std::vector<bool> able = candidates(*own_, transports);
  const int size = static_cast<int>(command.members.size());
  if (size > wire::kMostDevices ||
      std::ranges::count(command.members, rank, &wire::Connect::Member::rank) != std::ranges::count(able, true)) {
    wire::refuse("direct links do not match their devices");
  }
  auto next = able.begin();
  for (const auto [index, its_rank] : command.members) {
    Member& member = members_.emplace_back(Member{index, its_rank});
    if (its_rank != rank) continue;
    next = std::find(next, able.end(), true);
    member.device = &own_->device(static_cast<int>(next++ - able.begin()));
    member.transport = transports.make("direct-" + std::to_string(seed_), static_cast<int>(members_.size()) - 1, size);
    for (const wire::Connect::Member& other : command.members)
      member.streams.push_back(other.rank == rank ? std::nullopt : new_stream(*member.device));
  }
}

int DirectLinks::member_of(int device) const {
  const auto found = std::ranges::find(members_, device, &Member::index);
  return found == members_.end() ? -1 : static_cast<int>(found - members_.begin());
}

bool DirectLinks::joins(int from, int to) const { return member_of(from) >= 0 && member_of(to) >= 0; }

/// On a stream of the link's, so that later kernels wait only if they need the copy.
Event DirectLinks::queue(int own, int other, const at::Tensor& dense, bool sends) const {
  if (dense.numel() == 0) return {};
  const Member& member = members_[member_of(own)];
  const int peer = member_of(other);
  const c10::Stream& stream = *member.streams[peer];
  const at::Tensor bytes = dense.as_strided({dense.numel()}, {1}).view(at::kByte);
  member.device->record_event().block(stream);
  const c10::StreamGuard current(stream);
  sends ? member.transport->send(bytes, peer) : member.transport->receive(bytes, peer);
  c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(dense.storage().data_ptr(), stream);
  return Event::after(stream);
}

Event DirectLinks::send(int from, int to, const at::Tensor& dense) const { return queue(from, to, dense, true); }

Arrival DirectLinks::receive(int from, int to, const Type& type) const {
  const auto options = at::TensorOptions(members_[member_of(to)].device->place());
  const at::Tensor tensor = at::empty_strided(type.shape, dense_strides(type.shape, type.order),
                                              options.dtype(static_cast<at::ScalarType>(type.dtype)));
  return {.tensor = tensor, .done = queue(to, from, tensor, false)};
}

void DirectLinks::abort() const {
  for (const Member& member : members_) {
    if (member.transport) member.transport->abort();
  }
}

/// The seconds that one way took, or none if wrong data came.
std::optional<double> DirectLinks::exchange(const Member& own, const Member& other, int64_t words) const {
  const auto words_from = [&](const Member& from, const Member& to) {
    return words_of(seed_ + (words * wire::kMostDevices + from.index) * wire::kMostDevices + to.index, words);
  };
  const at::Tensor mine = put(*own.device, words_from(own, other));
  own.device->record_event().wait();
  const auto start = std::chrono::steady_clock::now();
  if (own.index < other.index) send(own.index, other.index, mine);
  const Arrival arrival = receive(other.index, own.index, {DType::kLong, {words}});
  (own.index < other.index ? arrival.done : send(own.index, other.index, mine)).wait();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  own.device->await(arrival.done);
  const Arrival came = download(*own.device, arrival.tensor, *own.device->stream());
  came.done.wait();
  const at::Tensor theirs = words_from(other, own);
  if (std::memcmp(came.tensor.const_data_ptr(), theirs.const_data_ptr(), theirs.nbytes()) != 0) return std::nullopt;
  return taken.count() / 2;
}

wire::Probe DirectLinks::probe() const {
  // Each member takes the others in order, so no two wait for each other.
  const auto probe_from = [this](const Member& own) {
    const c10::InferenceMode plain;
    wire::Probe found;
    for (const Member& other : members_) {
      if (other.rank == own.rank) continue;
      try {
        own.device->visit([&] {
          // The first also sets the connection up.
          const auto first = exchange(own, other, 1);
          const auto large = exchange(own, other, large_words_);
          const auto small = exchange(own, other, kSmallWords);
          TORCH_CHECK(first && large && small, "it delivers wrong data");
          found.latency = std::max(found.latency, *small);
          found.seconds_per_byte = std::max(found.seconds_per_byte, *large / static_cast<double>(8 * large_words_));
        });
      } catch (const std::exception& error) {
        const std::string what = message_of(error);
        found.fault = own.device->name() + ": " + what.substr(0, what.find('\n'));
      }
    }
    return found;
  };
  std::vector<std::future<wire::Probe>> probes;
  for (const Member& member : members_) {
    if (member.device != nullptr) probes.push_back(std::async(std::launch::async, probe_from, std::cref(member)));
  }
  wire::Probe worst;
  for (std::future<wire::Probe>& each : probes) worst.add(each.get());
  return worst;
}

}  // namespace tutti
