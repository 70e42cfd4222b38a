#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace tutti {

/// What one device of the pool has done.
struct DeviceStats {
  std::string name;
  double flops = 0;
  double busy_seconds = 0;
  int64_t peak_bytes = 0;
  int64_t bytes_sent = 0;
  /// What plans may use of its memory.
  int64_t memory_bytes = 0;
  /// What it has copied to the host to make room, and back.
  int64_t bytes_offloaded = 0;
  int64_t bytes_fetched = 0;
};

/// Counts of what has run since the start, or since `reset_stats`.
struct Stats {
  int64_t graphs_run = 0;
  int64_t plans_built = 0;
  /// The plans that needed a search for their split. The others give a known split new shapes.
  int64_t strategies_searched = 0;
  double plan_seconds = 0;
  /// Of the last training step; before the first one, of the last graph; empty before any has run.
  std::string strategy;
  /// The ops that ran whole for lack of a rule, and how often.
  std::map<std::string, int64_t> unsplit_ops;
  std::vector<DeviceStats> devices;
  /// The most that a plan has counted on for what is offloaded, and what plans may use.
  int64_t host_peak_bytes = 0;
  int64_t host_memory_bytes = 0;
  /// Of `graphs_run`, those that were replayed from CUDA graphs.
  int64_t graphs_replayed = 0;
  /// What rank 0 has spent on asking other machines for runs and reading their replies, in time of its core and bytes.
  double control_seconds = 0;
  int64_t control_bytes = 0;
};

}  // namespace tutti
