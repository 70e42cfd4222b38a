#include <algorithm>

#include "distributed/wire/validate.h"
#include "ir/collective.h"

namespace tutti::wire {
namespace {

/// A machine has a tag for each vote, and the rest up to those of single tensors.
constexpr size_t kMostVotes = 12;
constexpr int kMostTags = 1 << 29;

void require_of_routes(bool holds, const char* fault) {
  if (!holds) refuse(std::string("a plan's routes ") + fault);
}

void check_leg(const Routes::Leg& leg, const Graph& program, const Cluster& cluster, int rank,
               std::span<const int> home) {
  const auto is_in_pool = [&](int device) { return device >= kHost && device < cluster.size(); };
  require_of_routes(is_in_pool(leg.device) && cluster.rank_of(leg.device) == rank && !leg.messages.empty(),
                    "name no device");
  validate(leg.sent);
  require_of_routes(leg.source == kNoValue || (is_index(leg.source, home.size()) && home[leg.source] == leg.device),
                    "send no value");
  int64_t room = -1;
  if (leg.node != -1) {
    require_of_routes(is_index(leg.node, program.nodes.size()) && leg.before <= leg.node &&
                          is_copy(program.nodes[leg.node]) && program.nodes[leg.node].device == leg.device,
                      "receive for no node");
    room = program.values[program.nodes[leg.node].outputs.front()].bytes();
  }
  const int64_t source = leg.source == kNoValue ? -1 : leg.sent.bytes();
  for (const Routes::Message& message : leg.messages) {
    require_of_routes(
        is_in_pool(message.peer) && cluster.rank_of(message.peer) != rank && is_index(message.tag, kMostTags),
        "name no link");
    require_of_routes(is_range(message.offset, message.bytes, message.sends ? source : room), "reach outside a tensor");
    require_of_routes(leg.members.empty() || std::ranges::count(leg.members, message.peer) == 1, "name no link");
  }
  require_of_routes(leg.members.empty() ? !leg.gathers : source >= 0 && room >= 0,
                    "have a collective without a tensor");
}

}  // namespace

void validate_routes(const MachinePlan& own, const Cluster& cluster, int rank, std::span<const int> home) {
  const Graph& program = own.plan.program;
  const Routes& routes = own.routes;
  const std::vector<int> producer = producers(program);
  std::vector<bool> receives(program.nodes.size());
  for (const Routes::Leg& leg : routes.legs) {
    check_leg(leg, program, cluster, rank, home);
    require_of_routes(leg.source == kNoValue || producer[leg.source] < leg.before, "send what has not been made");
    if (leg.node < 0) continue;
    require_of_routes(!receives[leg.node], "receive twice for a node");
    receives[leg.node] = true;
  }
  require_of_routes(std::ranges::is_sorted(routes.legs, {}, &Routes::Leg::before), "are out of order");
  for (size_t n = 0; n < receives.size(); ++n)
    require_of_routes(receives[n] || !is_copy(program.nodes[n]) || !program.nodes[n].inputs.empty(),
                      "leave a copy without a source");
  for (const auto [node, leg] : routes.releases) {
    require_of_routes(is_index(node, program.nodes.size()) && is_index(leg, routes.legs.size()) &&
                          routes.legs[leg].before <= node && routes.legs[leg].device == program.nodes[node].device,
                      "release what has not been sent");
  }

  const auto is_rank = [&](int each) { return is_index(each, cluster.ranks()); };
  require_of_routes(std::ranges::all_of(routes.ranks, is_rank) && routes.consensuses.size() <= kMostVotes,
                    "name no machine");
  for (const Routes::Consensus& consensus : routes.consensuses) {
    require_of_routes(
        consensus.counts.size() == cluster.devices.size() && std::ranges::all_of(consensus.listeners, is_rank),
        "name no machine");
    for (int device = 0; device < cluster.size(); ++device) {
      require_of_routes(cluster.rank_of(device) != rank ||
                            is_index(consensus.counts[device], own.plan.device_nodes.at(device).size() + 1),
                        "have a vote that is never due");
    }
  }
  require_of_routes(std::ranges::is_sorted(routes.consensuses, {}, &Routes::Consensus::first), "are out of order");
}

}  // namespace tutti::wire
