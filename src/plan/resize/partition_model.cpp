#include "plan/resize/partition_model.h"

#include <algorithm>
#include <set>

namespace tutti {
namespace {

void append_ranges(const Shards& shards, Ints& ranges) {
  for (const Shard& shard : shards) ranges.insert(ranges.end(), {shard.length(), shard.end});
}

std::vector<int> devices_of(const Partition& partition) {
  std::vector<int> devices(partition.shards.size());
  std::ranges::transform(partition.shards, devices.begin(), &Shard::device);
  return devices;
}

/// Micro-batches have ranges of their own, which are sums of their shards'.
bool can_be_divided(const Partition& partition) {
  const std::vector<int> devices = devices_of(partition);
  return std::set(devices.begin(), devices.end()).size() == devices.size();
}

}  // namespace

Ints PartitionModel::ranges_of(std::span<const Partition> partitions) {
  Ints ranges;
  for (const Partition& partition : partitions) append_ranges(partition.shards, ranges);
  return ranges;
}

bool PartitionModel::add(std::span<const int64_t> recorded, std::span<const Partition> partitions) {
  if (partitions_.empty()) partitions_.assign(partitions.begin(), partitions.end());
  const auto are_alike = [](const Partition& a, const Partition& b) { return devices_of(a) == devices_of(b); };
  if (!std::ranges::equal(partitions_, partitions, are_alike)) return false;
  model_.add(recorded, ranges_of(partitions));
  totals_.clear();
  is_rounded_.clear();
  size_t place = 0;
  for (const Partition& partition : partitions) {
    const size_t end = place + 2 * partition.shards.size();
    const SizeModel::Column total = totals_.emplace_back(model_.column_of(end - 1));
    bool is_rounded = false;
    for (; place < end; ++place) is_rounded = is_rounded || !model_.are_proportional(model_.column_of(place), total);
    if (!model_.explains(total) || (is_rounded && !can_be_divided(partition))) return false;
    is_rounded_.push_back(is_rounded);
  }
  // Between two partitions of one dimension, devices send the overlaps of their ranges, which are differences.
  for (size_t i = 0; i < totals_.size(); ++i) {
    if (is_rounded_[i] && std::ranges::count(totals_, totals_[i]) > 1) return false;
  }
  return true;
}

std::optional<Ints> PartitionModel::predict(std::span<const int64_t> recorded) const {
  Ints ranges;
  if (partitions_.empty()) return ranges;
  const std::optional<SizeModel::Prediction> sizes = model_.predict(recorded);
  if (!sizes) return std::nullopt;
  for (size_t i = 0; i < partitions_.size(); ++i) {
    const Partition& partition = partitions_[i];
    const size_t end = ranges.size() + 2 * partition.shards.size();
    if (const std::optional<int64_t> total = (*sizes)[totals_[i]]; total && is_rounded_[i])
      append_ranges(divide(0, *total, devices_of(partition), partition.proportions), ranges);
    while (!is_rounded_[i] && ranges.size() < end) {
      const std::optional<int64_t> size = (*sizes)[model_.column_of(ranges.size())];
      if (!size) break;
      ranges.push_back(*size);
    }
    if (ranges.size() != end) return std::nullopt;
  }
  return ranges;
}

}  // namespace tutti
