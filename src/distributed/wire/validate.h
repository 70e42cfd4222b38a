// Whether what another machine has sent is safe to act on. Everything here throws `Error`, saying why, if it is not.
//
// It vouches for what tutti's own code relies on: every index, the order of the steps, and the shapes that its
// fused loops and its views take on trust. The arguments of any other op are left to that op's kernel.
#pragma once

#include <string>

#include "distributed/wire/messages.h"

namespace tutti::wire {

/// The most devices that a pool of several machines may have, and the most nodes in one of its plans.
inline constexpr int kMostDevices = 1024;
inline constexpr int kMostNodes = 1 << 24;

void validate(const Type& type);
void validate(const Cluster& cluster);

/// `cluster` must have been validated. Returns how many numbers a run of the plan must bring.
int validate(const Plan& plan, const Cluster& cluster);

/// The rest need a validated plan.
void validate(const RunRequest& order, const Plan& plan, int numbers);
void validate(const RunReply& reply, const Plan& plan, const Cluster& cluster, int rank);

/// One node of a program whose values and edges are sound. Returns how many numbers it needs.
int validate_node(const Graph& program, const Node& node, bool is_on_worker);

/// The loops of a generated node.
void validate_loops(const Graph& program, const Node& node, const LoopTable& table);

/// Only ATen's ops and tutti's own, and none that touches files or the terminal.
bool may_run_on_worker(std::string_view op);

[[noreturn]] void refuse(const std::string& fault);

inline bool is_index(int64_t index, size_t size) { return index >= 0 && static_cast<size_t>(index) < size; }

}  // namespace tutti::wire
