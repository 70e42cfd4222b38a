#include "plan/overlap/buckets.h"

#include <algorithm>

namespace tutti {
namespace {

/// Larger buckets spare few more copies, and the first and the last have no arithmetic beside them.
constexpr int64_t kLargestBucket = int64_t{64} << 20;
constexpr int64_t kSmallestBucket = int64_t{1} << 20;
/// A small model still gets this many, so that most of them overlap with its arithmetic.
constexpr int64_t kFewestBuckets = 4;
/// Packing a tensor that is this fraction of a bucket costs more than its own copies do.
constexpr int64_t kAloneFraction = 4;
/// A bucket that crosses a link in this time is not worth making smaller.
constexpr double kQuickSeconds = 5e-4;
/// Fractions of the smallest device's memory.
constexpr int64_t kBucketFraction = 256;
constexpr int64_t kMinimalBucketFraction = 1024;
constexpr int64_t kBucketsInFlightFraction = 16;
constexpr int64_t kReshardingInFlightFraction = 64;

}  // namespace

BucketRules::BucketRules(const spmd::Program& program, ShardTable& table, const Problem& problem, MemoryPolicy memory)
    : program_(program), table_(table), varying_sizes_(problem.varying_sizes) {
  const int64_t least = std::ranges::min(problem.cluster.devices, {}, &Cluster::Device::memory).memory;
  largest_ = std::min(kLargestBucket, least / (memory.overlaps_copies() ? kBucketFraction : kMinimalBucketFraction));
  quick_bytes_ =
      static_cast<int64_t>(kQuickSeconds * problem.cluster.link(0, problem.cluster.size() - 1).bytes_per_second);
  bytes_in_flight_ = least / (memory.reshards_after_forward() ? kReshardingInFlightFraction : kBucketsInFlightFraction);
  for (const spmd::Instruction& instruction : program.instructions) {
    if (const std::optional<Key> key = key_of(instruction)) totals_[*key] += bytes_of(instruction);
  }
}

std::optional<BucketRules::Key> BucketRules::key_of(const spmd::Instruction& instruction) const {
  const auto* collective = instruction.as<spmd::Collective>();
  if (collective == nullptr || instruction.operands.size() != 1) return std::nullopt;
  const auto [kind, axis, in_background] = *collective;
  const PlacementView& from = program_.values[instruction.operands.front()].sharding[axis];
  const spmd::Value& result = program_.values[instruction.results.front()];
  const PlacementView& to = result.sharding[axis];
  // Moments are no elementwise reduction.
  if ((kind != CollectiveKind::kAllGather && !reduces(kind)) || from.reduce == Reduce::kMoments) return std::nullopt;
  const PlacementView& sharded = from.is_sharded() ? from : to;
  const auto varies = [&](int64_t size) { return std::ranges::binary_search(varying_sizes_, size); };
  return Key{kind,
             axis,
             table_.devices_of(from.shards),
             table_.devices_of(to.shards),
             table_.devices_of(result.sharding[1 - axis].shards),
             result.type.dtype,
             from.reduce,
             !sharded.is_sharded() || is_contiguous(result.type, sharded.shard_dim),
             std::ranges::any_of(result.type.shape, varies) ? result.type.shape : Shape()};
}

int64_t BucketRules::limit(const Key& key) const {
  return std::min(largest_, std::max(kSmallestBucket, totals_.at(key) / kFewestBuckets));
}

int64_t BucketRules::tapered_limit(const Key& key, int64_t beyond) const {
  return std::min(limit(key), std::max({kSmallestBucket, quick_bytes_, beyond}));
}

bool BucketRules::goes_alone(const spmd::Instruction& collective, const Key& key) const {
  return bytes_of(collective) >= limit(key) / kAloneFraction;
}

int64_t BucketRules::bytes_of(const spmd::Instruction& collective) const {
  const auto total = [&](const std::vector<ValueId>& values) {
    int64_t bytes = 0;
    for (const ValueId value : values) bytes += program_.local_bytes(value);
    return bytes;
  };
  return std::max(total(collective.operands), total(collective.results));
}

int BucketRules::stage_of(const spmd::Instruction& instruction) const {
  const auto* compute = instruction.as<spmd::Compute>();
  const Shards* rows = compute != nullptr ? compute->shards[kOuter]
                                          : program_.values[instruction.results.front()].sharding[kOuter].shards;
  return std::max(rows->front().device, 0);
}

void add_to_bucket(spmd::Instruction& bucket, const spmd::Instruction& member) {
  bucket.operands.insert(bucket.operands.end(), member.operands.begin(), member.operands.end());
  bucket.results.insert(bucket.results.end(), member.results.begin(), member.results.end());
}

}  // namespace tutti
