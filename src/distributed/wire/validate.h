// Whether what another machine has sent is safe to act on. Everything here throws `Error`, saying why, if it is not.
//
// It vouches for what tutti's own code relies on: every index, the order of the steps, and the shapes that its
// fused loops and its views take on trust. The arguments of any other op are left to that op's kernel.
#pragma once

#include <span>
#include <string>

#include "distributed/wire/messages.h"

namespace tutti::wire {

/// The most devices that a pool of several machines may have, and the most nodes in one of its plans.
inline constexpr int kMostDevices = 1024;
inline constexpr int kMostNodes = 1 << 24;

void validate(const Type& type);
void validate(const Cluster& cluster);

/// `cluster` must have been validated. Returns how many numbers a run of the plan must bring.
int validate(const MachinePlan& own, const Cluster& cluster, int rank);

/// The rest need a validated plan.
/// Earlier runs have brought `known` numbers.
void validate(const RunRequest& request, const Plan& plan, int known, int needed);
/// `nodes` counts those of the machine's own plan.
void validate(const RunReply& reply, const Plan& whole, size_t nodes, size_t devices);

/// Those of a machine whose plan is otherwise sound. `home` has each value's device.
void validate_routes(const MachinePlan& own, const Cluster& cluster, int rank, std::span<const int> home);

/// One node of a program whose values and edges are sound. Returns how many numbers it needs.
int validate_node(const Graph& program, const Node& node, bool is_on_worker);

/// The loops of a generated node.
void validate_loops(const Graph& program, const Node& node, const LoopTable& table);

/// Only ATen's ops and tutti's own, and none that touches files or the terminal.
bool may_run_on_worker(std::string_view op);

[[noreturn]] void refuse(const std::string& fault);

/// Whether `count` things from `first` on are among `size`.
inline bool is_range(int64_t first, int64_t count, int64_t size) {
  return first >= 0 && count >= 0 && first <= size && count <= size - first;
}

inline bool is_index(int64_t index, size_t size) { return index >= 0 && static_cast<size_t>(index) < size; }

}  // namespace tutti::wire
