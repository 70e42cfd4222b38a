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
      traffic_(routes.legs.size()),
      polls_(routes.consensuses.size()) {
  const auto devices = std::ranges::count(hardware.cluster().devices, hardware.rank(), &Cluster::Device::rank);
  for (Poll& poll : polls_) poll.missing = static_cast<int>(devices);
}

std::vector<ProcessGroup::Pending> Exchange::begin(int leg, const at::Tensor& tensor, bool sends) {
  std::vector<ProcessGroup::Pending> pending;
  for (const Routes::Message& message : routes_.legs[leg].messages) {
    if (message.sends != sends || message.bytes == 0) continue;
    const at::Tensor bytes = byte_range(tensor, message.offset, message.bytes);
    const int peer = hardware_.cluster().rank_of(message.peer);
    const int tag = tags::kMessages + message.tag;
    pending.push_back(sends ? process_group_.send(bytes, peer, tag) : process_group_.receive(bytes, peer, tag));
  }
  return pending;
}

void Exchange::send(int leg, const at::Tensor& source) {
  const std::scoped_lock lock(traffic_[leg].mutex);
  traffic_[leg].going = begin(leg, source, true);
}

void Exchange::expect(int leg) {
  Traffic& own = traffic_[leg];
  const std::scoped_lock lock(own.mutex);
  if (std::exchange(own.is_expected, true)) return;
  const Node& node = plan_.program.nodes[routes_.legs[leg].node];
  own.room = empty_of(plan_.program.values[node.outputs.front()], hardware_.device(node.device).pinned_allocator());
  own.coming = begin(leg, own.room, false);
}

at::Tensor Exchange::take(int leg) {
  expect(leg);
  return std::move(traffic_[leg].room);
}

void Exchange::await(int leg, bool sends) {
  Traffic& own = traffic_[leg];
  const std::scoped_lock lock(own.mutex);
  process_group_.wait(std::exchange(sends ? own.going : own.coming, {}));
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
  return count_votes(polls_.at(next - routes_.consensuses.begin() - 1));
}

void Exchange::finish() {
  for (std::vector<ProcessGroup::Pending>& command : commands_) process_group_.wait(std::move(command));
  for (int leg = 0; leg < std::ssize(traffic_); ++leg) {
    for (const bool sends : {false, true}) await(leg, sends);
  }
  for (Poll& poll : polls_) {
    count_votes(poll);
    process_group_.wait(std::move(poll.sent));
  }
}

}  // namespace tutti
