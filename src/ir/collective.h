// Collectives, and the bodies of the nodes that carry them out on one device.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "ir/graph.h"

namespace tutti {

/// What takes a value from one placement to another, along one axis of the mesh. Senders and receivers may differ.
enum class CollectiveKind : uint8_t {
  /// Shards go to other devices, or get other ranges on the same dimension.
  kSend,
  kBroadcast,
  kScatter,
  kAllGather,
  kAllToAll,
  kReduceScatter,
  kAllReduce,
};

/// `all-gather`
const char* name_of(CollectiveKind kind);

constexpr bool reduces(CollectiveKind kind) { return kind >= CollectiveKind::kReduceScatter; }

/// The body of a `kCollective` node. Ranges count the elements of dense tensors, as they lie in memory.
struct Pulls {
  struct Copy {
    int from = 0;
    int64_t source = 0;
    int64_t target = 0;
    int64_t count = 0;
    /// So many ranges of that length, each a step further on at both ends.
    int64_t repeats = 1;
    int64_t source_step = 0;
    int64_t target_step = 0;

    int64_t total() const { return repeats * count; }
  };

  CollectiveKind kind = CollectiveKind::kAllGather;
  /// Nothing needs it soon, so it goes on a stream where it holds up no activations.
  bool in_background = false;
  /// In a device's own program there is one for each input of the node.
  std::vector<Copy> copies{};
};

/// The body of a `kPack` or a `kUnpack` node. A bucket is flat, and has one segment for each peer, which holds that
/// peer's shard of every tensor in turn. What is unpacked may also be a stack of such buckets, which are summed.
struct BucketLayout {
  /// A tensor's memory is `rows` rows of `pitch` elements, and its shard is `length` columns from `begin` on.
  struct Slice {
    int64_t rows = 1;
    int64_t pitch = 0;
    int64_t begin = 0;
    int64_t length = 0;
  };

  /// Consecutive segments with equal shards. Each begins where the one before ends, in the bucket and in the tensors.
  struct Run {
    int64_t offset = 0;
    int64_t segments = 1;
    /// The first segment's, one for each tensor.
    std::vector<Slice> slices{};
  };

  std::vector<Run> runs;
};

template <typename Body>
const Body& body_of(const Node& node) {
  return *std::get<std::shared_ptr<const Body>>(*node.find("body"));
}

inline bool is_host_copy(const Node& node) { return node.op == OpKind::kOffload || node.op == OpKind::kFetch; }

/// It copies between a device and another or the host, on a stream that is not the kernels'.
inline bool is_copy(const Node& node) {
  return node.op == OpKind::kTransfer || node.op == OpKind::kCollective || is_host_copy(node);
}

/// Where a copy's data comes from.
struct Inflow {
  int from = kHost;
  int64_t bytes = 0;
};

/// Empty unless the node is a copy. What a collective has from its own device is left out.
std::vector<Inflow> inflows_of(const Graph& program, const Node& node);

}  // namespace tutti
