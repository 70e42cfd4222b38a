// Which of a plan's copies pass between the devices of this machine.
#pragma once

#include <unordered_map>
#include <vector>

#include "plan/plan.h"

namespace tutti {

struct LocalLinks {
  /// The largest copy over a link, by which every run checks that link. Its range counts bytes.
  struct Sample {
    int from = 0;
    int to = 0;
    int node = 0;
    int64_t source = 0;
    int64_t bytes = 0;
  };

  /// Of a `kSend` node.
  struct Readers {
    /// One for each copy that reads it.
    std::vector<int> devices;
    /// The samples among those.
    std::vector<int> samples;
  };

  LocalLinks(const Plan& plan, const Cluster& cluster);

  std::vector<Sample> samples;
  /// For each device, the samples that it sends and those that it receives.
  std::vector<std::vector<int>> outgoing;
  std::vector<std::vector<int>> incoming;
  /// By node.
  std::unordered_map<int, Readers> readers;
};

}  // namespace tutti
