// Decides which replicas own each parameter, with its gradient and its optimizer state, as ZeRO and FSDP do.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "plan/pipeline/device_map.h"

namespace tutti {

/// The nodes outside the batch's and the weights' regions that pass values of one size to each other, such as one
/// parameter's update. They have the same devices along the outer axis.
struct ParameterGroup {
  double bytes = 0;
  /// Where one of its inputs is now, if that is within its stage.
  std::optional<Placement> home{};
  std::vector<int> owners{};
};

class ParameterGroups {
 public:
  /// `map` needs only its stages and proportions so far. `rows` has those of each stage.
  ParameterGroups(const Problem& problem, const Analysis& analysis, const Splits& splits, const DeviceMap& map,
                  const Stages& rows);

  /// Null if the node is in none, or in one that neither reads nor writes what outlives the step.
  const ParameterGroup* of(int node) const;

 private:
  bool is_rest(int node) const { return !analysis_.is_view[node] && splits_.roles[node] == Role::kRest; }
  int root_of(int member) const;
  void join_members();
  void find_lasting_values();
  size_t owners_wanted(int root, double of_stage) const;
  void choose_owners();

  const Problem& problem_;
  const Analysis& analysis_;
  const Splits& splits_;
  const DeviceMap& map_;
  const Stages& rows_;
  mutable std::vector<int> parent_;
  /// For each value, the first node of a group that is as large as it, or -1.
  std::vector<int> first_member_;
  /// By the root of their members.
  std::map<int, ParameterGroup> groups_;
};

}  // namespace tutti
