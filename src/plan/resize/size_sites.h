// Where a plan and its problem keep the numbers that follow from the recorded sizes.
#pragma once

#include <string_view>
#include <vector>

#include "plan/plan.h"

namespace tutti {

/// Whether this argument of the op is a size or a list of sizes, rather than a dimension, a mode or a stride.
bool states_sizes(const Op& op, std::string_view argument);

/// Addresses within a plan and its problem. They stay valid when those are moved.
///
/// Every size that a pass writes is a product of recorded sizes and of the ranges in `Plan::partitions`, or a sum of
/// terms that are listed as `proportional`. A pass that adds another kind must list it as `fixed`.
struct SizeSites {
  /// The plan's nodes first get bodies of their own, where they shared them with other plans.
  SizeSites(Plan& plan, Problem& problem);

  /// Those of the program's values, then of its nodes, and then all others.
  std::vector<int64_t*> sizes;
  /// Constants of the arithmetic, such as the count by which a mean divides.
  std::vector<double*> constants;

  /// Where the sites of each of the program's values and nodes begin, and at last where they end.
  std::vector<size_t> of_values;
  std::vector<size_t> of_nodes;
  std::vector<size_t> constants_of_nodes;

  /// Sets of places among `sizes`. The plan is right only while those of a set grow alike.
  std::vector<std::vector<size_t>> proportional;
  /// The plan is right only for the present sizes in these places.
  std::vector<size_t> fixed;
};

}  // namespace tutti
