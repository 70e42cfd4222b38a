#include "runtime/remote/exchange.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <utility>

#include "devices/remote/workers.h"

namespace tutti {
namespace {

at::Tensor vote_of(bool against) {
  at::Tensor vote = empty_of({DType::kByte}, c10::GetCPUAllocator());
  *vote.mutable_data_ptr<uint8_t>() = against ? 1 : 0;
  return vote;
}

}  // namespace

Exchange::Exchange(const Plan& plan, const Routes& routes, const Hardware& hardware)
    : plan_(plan),
      routes_(routes),
      hardware_(hardware),
      mesh_(*hardware.mesh()),
      direct_(mesh_.direct_links()),
      parcels_(routes.parcels.size()),
      polls_(routes.ballots.size()) {
  const auto devices = std::ranges::count(hardware.machine().devices, hardware.rank(), &Machine::Device::rank);
  for (Poll& poll : polls_) poll.missing = static_cast<int>(devices);
}

Exchange::Parcel& Exchange::parcel(int node) {
  return parcels_[std::ranges::lower_bound(routes_.parcels, node) - routes_.parcels.begin()];
}

const DirectLinks* Exchange::direct_way(int node) const {
  return direct_ && direct_->joins(plan_.steps[node].sender, plan_.program.nodes[node].device) ? direct_.get()
                                                                                               : nullptr;
}

void Exchange::send(int node, const at::Tensor& tensor) {
  Parcel& own = parcel(node);
  const std::scoped_lock lock(own.mutex);
  const int peer = hardware_.machine().rank_of(plan_.program.nodes[node].device);
  own.pending = mesh_.send(tensor, peer, tags::kParcels + node);
}

void Exchange::expect(int node) {
  Parcel& own = parcel(node);
  const std::scoped_lock lock(own.mutex);
  if (std::exchange(own.is_begun, true)) return;
  const Node& transfer = plan_.program.nodes[node];
  own.room =
      empty_of(plan_.program.values[transfer.outputs.front()], hardware_.device(transfer.device).pinned_allocator());
  own.pending = mesh_.receive(own.room, hardware_.machine().rank_of(plan_.steps[node].sender), tags::kParcels + node);
}

at::Tensor Exchange::take(int node) {
  expect(node);
  return std::move(parcel(node).room);
}

void Exchange::await(int node) {
  Parcel& own = parcel(node);
  const std::scoped_lock lock(own.mutex);
  mesh_.wait(std::move(own.pending));
}

void Exchange::vote_if_due(int device, int count, c10::function_ref<bool()> has_failed) {
  if (count == 0) {
    std::call_once(listening_, [&] {
      for (int index = 0; index < std::ssize(polls_); ++index) {
        if (std::ranges::count(routes_.ballots[index].listeners, mesh_.rank()) == 0) continue;
        Poll& poll = polls_[index];
        for (const int peer : routes_.ranks) {
          if (peer == mesh_.rank()) continue;
          poll.coming.push_back(mesh_.receive(poll.votes.emplace_back(vote_of(true)), peer, tags::kBallots + index));
        }
      }
    });
  }
  for (int index = 0; index < std::ssize(polls_); ++index) {
    const Routes::Ballot& ballot = routes_.ballots[index];
    if (ballot.counts[device] != count || --polls_[index].missing > 0) continue;
    const at::Tensor vote = vote_of(has_failed());
    for (const int peer : ballot.listeners) {
      if (peer != mesh_.rank()) polls_[index].sent.push_back(mesh_.send(vote, peer, tags::kBallots + index));
    }
  }
}

bool Exchange::count_votes(Poll& poll) {
  const std::scoped_lock lock(poll.mutex);
  mesh_.wait(std::exchange(poll.coming, {}));
  return std::ranges::any_of(poll.votes, [](const at::Tensor& vote) { return *vote.const_data_ptr<uint8_t>() != 0; });
}

bool Exchange::has_failed_elsewhere(int node) {
  const auto next = std::ranges::upper_bound(routes_.ballots, node, {}, &Routes::Ballot::first);
  return count_votes(polls_[next - routes_.ballots.begin() - 1]);
}

void Exchange::finish() {
  for (std::vector<Mesh::Pending>& command : commands_) mesh_.wait(std::move(command));
  for (const int node : routes_.parcels) await(node);
  for (Poll& poll : polls_) {
    count_votes(poll);
    mesh_.wait(std::move(poll.sent));
  }
}

}  // namespace tutti
