// Predicts the ranges of a plan's shards from the sizes that were recorded.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/plan.h"
#include "plan/resize/size_model.h"

namespace tutti {

/// Ranges that have grown with their dimension go on doing so. The others have been rounded, as those of an odd batch
/// are, and are divided afresh.
class PartitionModel {
 public:
  /// The end and the length of every shard.
  static Ints ranges_of(std::span<const Partition> partitions);

  /// Returns false, and is then of no more use, unless all the samples' partitions can be predicted.
  bool add(std::span<const int64_t> recorded, std::span<const Partition> partitions);

  /// As `ranges_of`.
  std::optional<Ints> predict(std::span<const int64_t> recorded) const;

 private:
  /// Those of the first sample.
  std::vector<Partition> partitions_;
  SizeModel model_;
  /// For each partition, the column of its dimension's size.
  std::vector<SizeModel::Column> totals_;
  std::vector<bool> is_rounded_;
};

}  // namespace tutti
