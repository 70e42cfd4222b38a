#include "distributed/execution/exchange.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <utility>

#include "distributed/transport/workers.h"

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
      process_group_(*hardware.process_group()),
      direct_(process_group_.direct_links()),
      messages_(routes.messages.size()),
      polls_(routes.consensuses.size()) {
  const auto devices = std::ranges::count(hardware.cluster().devices, hardware.rank(), &Cluster::Device::rank);
  for (Poll& poll : polls_) poll.missing = static_cast<int>(devices);
}

Exchange::Message& Exchange::message(int node) {
  return messages_[std::ranges::lower_bound(routes_.messages, node) - routes_.messages.begin()];
}

const DirectLinks* Exchange::direct_way(int node) const {
  return direct_ && direct_->joins(plan_.steps[node].sender, plan_.program.nodes[node].device) ? direct_.get()
                                                                                               : nullptr;
}

void Exchange::send(int node, const at::Tensor& tensor) {
  Message& own = message(node);
  const std::scoped_lock lock(own.mutex);
  const int peer = hardware_.cluster().rank_of(plan_.program.nodes[node].device);
  own.pending = process_group_.send(tensor, peer, tags::kMessages + node);
}

void Exchange::expect(int node) {
  Message& own = message(node);
  const std::scoped_lock lock(own.mutex);
  if (std::exchange(own.is_begun, true)) return;
  const Node& transfer = plan_.program.nodes[node];
  own.room =
      empty_of(plan_.program.values[transfer.outputs.front()], hardware_.device(transfer.device).pinned_allocator());
  own.pending =
      process_group_.receive(own.room, hardware_.cluster().rank_of(plan_.steps[node].sender), tags::kMessages + node);
}

at::Tensor Exchange::take(int node) {
  expect(node);
  return std::move(message(node).room);
}

void Exchange::await(int node) {
  Message& own = message(node);
  const std::scoped_lock lock(own.mutex);
  process_group_.wait(std::move(own.pending));
}

void Exchange::vote_if_due(int device, int count, c10::function_ref<bool()> has_failed) {
  if (count == 0) {
    std::call_once(listening_, [&] {
      for (int index = 0; index < std::ssize(polls_); ++index) {
        if (std::ranges::count(routes_.consensuses[index].listeners, process_group_.rank()) == 0) continue;
        Poll& poll = polls_[index];
        for (const int peer : routes_.ranks) {
          if (peer == process_group_.rank()) continue;
          poll.coming.push_back(
              process_group_.receive(poll.votes.emplace_back(vote_of(true)), peer, tags::kVotes + index));
        }
      }
    });
  }
  for (int index = 0; index < std::ssize(polls_); ++index) {
    const Routes::Consensus& consensus = routes_.consensuses[index];
    if (consensus.counts[device] != count || --polls_[index].missing > 0) continue;
    const at::Tensor vote = vote_of(has_failed());
    for (const int peer : consensus.listeners) {
      if (peer != process_group_.rank())
        polls_[index].sent.push_back(process_group_.send(vote, peer, tags::kVotes + index));
    }
  }
}

bool Exchange::count_votes(Poll& poll) {
  const std::scoped_lock lock(poll.mutex);
  process_group_.wait(std::exchange(poll.coming, {}));
  return std::ranges::any_of(poll.votes, [](const at::Tensor& vote) { return *vote.const_data_ptr<uint8_t>() != 0; });
}

bool Exchange::has_failed_elsewhere(int node) {
  const auto next = std::ranges::upper_bound(routes_.consensuses, node, {}, &Routes::Consensus::first);
  return count_votes(polls_[next - routes_.consensuses.begin() - 1]);
}

void Exchange::finish() {
  for (std::vector<ProcessGroup::Pending>& command : commands_) process_group_.wait(std::move(command));
  for (const int node : routes_.messages) await(node);
  for (Poll& poll : polls_) {
    count_votes(poll);
    process_group_.wait(std::move(poll.sent));
  }
}

}  // namespace tutti
