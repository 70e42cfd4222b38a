// Only ranges of dense buffers cross a link. A sender's buffer has a segment for each receiver if the result is
// sharded, and else one for all. A receiver's has a segment from each sender.
//
//   sender     ── pack ── send ─┬──────────────────────────┬─ release ──
//   receiver's copy stream      └─ pull from every sender ─┤
//   receiver   ────────────────────────────────────────────┴─ reduce ── unpack ──
//
// A single tensor whose shards are contiguous is its own buffer, and is neither packed nor unpacked.
#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "plan/lower/rails.h"

namespace tutti {
namespace {

/// A dense tensor, and its segments: all of it, or its ranges on one dimension.
struct Segmented {
  Type type;
  std::optional<ShardDim> along{};
  const Shards* ranges = nullptr;

  BucketLayout::Slice slice(size_t segment) const {
    const int64_t numel = type.numel();
    if (!along || numel == 0) return {1, numel, 0, numel};
    int64_t rows = along->outer;
    for (int place = 0; (type.order.empty() ? place : type.order[place]) != along->dim; ++place)
      rows *= type.shape[type.order.empty() ? place : type.order[place]];
    const int64_t unit = numel / rows / along->size;
    return {rows, numel / rows, (*ranges)[segment].begin * unit, (*ranges)[segment].length() * unit};
  }
};

struct Buffer {
  /// Where each segment begins, and then where the last ends.
  Ints offsets;
  /// Null if it is the one tensor itself.
  std::shared_ptr<const BucketLayout> layout{};
};

Buffer buffer_for(const std::vector<Segmented>& tensors) {
  const size_t segments = tensors.front().along ? tensors.front().ranges->size() : 1;
  if (const BucketLayout::Slice first = tensors.front().slice(0); tensors.size() == 1 && first.rows == 1) {
    Buffer own{{first.begin}};
    for (size_t i = 0; i < segments; ++i) own.offsets.push_back(own.offsets.back() + tensors.front().slice(i).length);
    return own;
  }
  Ints offsets{0};
  BucketLayout layout;
  for (size_t segment = 0; segment < segments; ++segment) {
    const auto is_as_before = [&](const Segmented& tensor) {
      return (*tensor.ranges)[segment].length() == (*tensor.ranges)[segment - 1].length();
    };
    if (segment > 0 && std::ranges::all_of(tensors, is_as_before)) {
      ++layout.runs.back().segments;
      offsets.push_back(2 * offsets[segment] - offsets[segment - 1]);
      continue;
    }
    BucketLayout::Run& run = layout.runs.emplace_back(BucketLayout::Run{offsets.back()});
    int64_t end = offsets.back();
    for (const Segmented& tensor : tensors) {
      const BucketLayout::Slice& slice = run.slices.emplace_back(tensor.slice(segment));
      end += slice.rows * slice.length;
    }
    offsets.push_back(end);
  }
  return {std::move(offsets), std::make_shared<const BucketLayout>(std::move(layout))};
}

/// `count` tensors of this type, one after another.
Type stacked(Type type, int64_t count) {
  type.shape.insert(type.shape.begin(), count);
  for (int64_t& dim : type.order) ++dim;
  if (!type.order.empty()) type.order.insert(type.order.begin(), 0);
  return type;
}

class PullLowering {
 public:
  PullLowering(PlanBuilder& builder, const spmd::Instruction& instruction)
      : builder_(builder), instruction_(instruction), line_(builder, instruction) {}

  void start() {
    for (const int leader : builder_.leaders_of(line_.grid)) {
      for (const Shard& shard : *line_.from.shards) send(line_.source(shard, leader), leader);
    }
    find_rails();
    for (const int leader : builder_.leaders_of(line_.grid)) {
      if (needs_relay()) {
        halfway_[leader] = first_leg(leader);
      } else {
        arrive(leader, std::ssize(*line_.from.shards), outboxes_, [&](int receiver) { return copies_of(receiver); });
      }
    }
  }

  bool needs_relay() const { return !rails_.empty(); }

  void relay() {
    if (!needs_relay()) return;
    const Origin origin = std::exchange(builder_.origin, instruction_.origin);
    std::map<int, Outbox> relayed;
    for (const auto& [leader, part] : halfway_)
      relayed[leader].part = builder_.send(reduces(line_.kind) ? reduce(part) : part, true);
    for (const int leader : builder_.leaders_of(line_.grid)) {
      const Ints offsets = segments_of(leader);
      arrive(leader, rails_.at(leader).machines(), relayed, [&](int receiver) {
        const Rails& rails = rails_.at(receiver);
        return line_.kind == CollectiveKind::kAllGather       ? rails.gather_within_machine(offsets)
               : line_.kind == CollectiveKind::kReduceScatter ? rails.scatter_along_rail(offsets)
                                                              : rails.stack_along_rail(offsets.back());
      });
    }
    rails_.clear();
    builder_.origin = origin;
  }

  void finish() {
    relay();
    const Origin origin = std::exchange(builder_.origin, instruction_.origin);
    for (Arrival& arrival : arrivals_) {
      const int leader = builder_.device_of(arrival.part);
      const bool is_summed_in_unpacking =
          arrival.layout && line_.from.reduce == Reduce::kSum && is_floating(builder_.type_of(arrival.part).dtype);
      if (reduces(line_.kind) && !is_summed_in_unpacking) arrival.part = reduce(arrival.part);
      if (!arrival.layout) {
        builder_.part(instruction_.results.front(), leader) = arrival.part;
        continue;
      }
      Node unpack{.op = OpKind::kUnpack,
                  .args = {{"body", arrival.layout}},
                  .inputs = {arrival.part},
                  .device = leader,
                  .work = Work::kMemoryBound};
      for (const ValueId result : instruction_.results)
        unpack.outputs.push_back(builder_.part(result, leader) = builder_.new_part(dense_type(result, leader), leader));
      builder_.append(std::move(unpack));
    }
    builder_.origin = origin;
  }

 private:
  struct Outbox {
    ValueId part = kNoValue;
    Ints offsets{};
  };

  struct Arrival {
    ValueId part = kNoValue;
    std::shared_ptr<const BucketLayout> layout{};
  };

  Type dense_type(ValueId value, int device) const {
    Type type = builder_.local_type(value, device);
    type.dense = true;
    return type;
  }

  /// A device's tensors of `values`, in segments for the shards that `peers` have, which a `receiver` has too.
  std::vector<Segmented> segmented(const std::vector<ValueId>& values, int device, const std::vector<ValueId>& peers,
                                   int receiver) const {
    std::vector<Segmented> tensors;
    for (size_t i = 0; i < values.size(); ++i) {
      Segmented& tensor = tensors.emplace_back(Segmented{dense_type(values[i], device)});
      const PlacementView& placement = builder_.program.values[peers[i]].sharding[line_.axis];
      if (!placement.is_sharded()) continue;
      tensor.along = builder_.local_dim(placement.shard_dim, instruction_.results[i], receiver, line_.axis);
      tensor.ranges = placement.shards;
    }
    return tensors;
  }

  void send(int device, int receiver) {
    const int sender = builder_.leader_of(device);
    if (outboxes_.contains(sender)) return;
    Buffer buffer = buffer_for(segmented(instruction_.operands, device, instruction_.results, receiver));
    ValueId part = builder_.part(instruction_.operands.front(), sender);
    if (buffer.layout) {
      std::vector<ValueId> parts;
      parts.reserve(instruction_.operands.size());
      for (const ValueId operand : instruction_.operands) parts.push_back(builder_.part(operand, sender));
      part = builder_.emit({.op = OpKind::kPack, .args = {{"body", buffer.layout}}, .work = Work::kMemoryBound},
                           std::move(parts), {builder_.type_of(part).dtype, {buffer.offsets.back()}}, sender);
    }
    outboxes_[sender] = {builder_.send(part, true), std::move(buffer.offsets)};
  }

  const Outbox& outbox_of(const std::map<int, Outbox>& outboxes, int sender) const {
    const auto outbox = outboxes.find(builder_.leader_of(sender));
    if (outbox == outboxes.end()) throw UnlikeDevices();
    return outbox->second;
  }

  /// Each receiver begins with its next neighbour, so that no sender has them all at once.
  Rails::Copies copies_of(int receiver) const {
    Rails::Copies copies;
    copies.reserve(line_.from.shards->size());
    const int place = line_.grid.place(receiver, line_.axis);
    const size_t segment = line_.to.is_sharded() ? place : 0;
    int64_t target = 0;
    for (const Shard& shard : *line_.from.shards) {
      const int sender = line_.source(shard, receiver);
      const Ints& offsets = outbox_of(outboxes_, sender).offsets;
      copies.push_back({sender, offsets[segment], target, offsets[segment + 1] - offsets[segment]});
      target += copies.back().count;
    }
    std::ranges::rotate(copies, copies.begin() + (place + 1) % std::ssize(copies));
    return copies;
  }

  /// For all receivers or for none.
  void find_rails() {
    // Moments cannot be reduced in a buffer that has lost their shape.
    const bool scatters_moments = line_.kind == CollectiveKind::kReduceScatter && line_.from.reduce == Reduce::kMoments;
    if ((line_.kind != CollectiveKind::kAllGather && !reduces(line_.kind)) || scatters_moments) return;
    for (const int receiver : line_.grid.devices) {
      std::optional<Rails> own = Rails::of(line_, builder_.cluster, receiver);
      if (!own || (needs_relay() && own->width() != rails_.begin()->second.width())) return rails_.clear();
      rails_.emplace(receiver, *std::move(own));
    }
  }

  /// As `Rails` takes them.
  Ints segments_of(int leader) const {
    if (reduces(line_.kind)) return outbox_of(outboxes_, leader).offsets;
    Ints offsets{0};
    for (const Shard& shard : *line_.from.shards)
      offsets.push_back(offsets.back() + outbox_of(outboxes_, line_.source(shard, leader)).offsets.back());
    return offsets;
  }

  ValueId first_leg(int leader) {
    const Ints offsets = segments_of(leader);
    const Rails& own = rails_.at(leader);
    Type type = builder_.type_of(outbox_of(outboxes_, leader).part);
    if (line_.kind != CollectiveKind::kAllReduce) type = {type.dtype, {own.machines() * Rails::slot(offsets)}};
    if (reduces(line_.kind)) type = stacked(std::move(type), own.width());
    return pull(leader, std::move(type), outboxes_, [&](int receiver) {
      const Rails& rails = rails_.at(receiver);
      return line_.kind == CollectiveKind::kAllGather       ? rails.gather_along_rail(offsets)
             : line_.kind == CollectiveKind::kReduceScatter ? rails.scatter_within_machine(offsets)
                                                            : rails.stack_within_machine(offsets.back());
    });
  }

  using CopiesOf = std::function<Rails::Copies(int receiver)>;

  /// A group's node reads each leader's buffer once, and a device's own node has an input for each copy.
  ValueId pull(int leader, Type type, const std::map<int, Outbox>& outboxes, const CopiesOf& copies_for) {
    Node node{OpKind::kCollective};
    std::vector<ValueId> inputs;
    builder_.vary(node, leader, [&](int receiver) {
      Pulls pulls{line_.kind, instruction_.as<spmd::Collective>()->in_background, copies_for(receiver)};
      for (const Pulls::Copy& copy : pulls.copies) {
        const ValueId part = outbox_of(outboxes, copy.from).part;
        if (!builder_.has_shared_groups() || std::ranges::find(inputs, part) == inputs.end()) inputs.push_back(part);
      }
      return std::vector<Arg>{{"body", std::make_shared<const Pulls>(std::move(pulls))}};
    });
    return builder_.emit(std::move(node), std::move(inputs), std::move(type), leader);
  }

  /// The last pull. A reduction has a partial result from each of its `senders`.
  void arrive(int leader, int64_t senders, const std::map<int, Outbox>& outboxes, const CopiesOf& copies_for) {
    const Buffer buffer = buffer_for(segmented(instruction_.results, leader, instruction_.operands, leader));
    Type type = dense_type(instruction_.results.front(), leader);
    if (buffer.layout) type = {type.dtype, {buffer.offsets.back()}};
    if (reduces(line_.kind)) type = stacked(std::move(type), senders);
    arrivals_.push_back({pull(leader, std::move(type), outboxes, copies_for), buffer.layout});
  }

  ValueId reduce(ValueId stack) {
    constexpr std::array kReducers{"aten::sum.dim_IntList", "aten::amax", "aten::amin", "tutti::reduce_moments"};
    Type type = builder_.type_of(stack);
    Node node{kReducers.at(static_cast<size_t>(line_.from.reduce)), {{"self", Operand{0}}}};
    if (line_.from.reduce != Reduce::kMoments) node.set("dim", Ints{0});
    // Integers would be widened.
    if (line_.from.reduce == Reduce::kSum && !is_floating(type.dtype))
      node.set("dtype", static_cast<int64_t>(type.dtype));
    node.work = Work::kReduction;
    node.flops = static_cast<double>(type.numel());
    type.shape.erase(type.shape.begin());
    if (!type.order.empty()) type.order.erase(type.order.begin());
    for (int64_t& dim : type.order) --dim;
    return builder_.emit(std::move(node), {stack}, std::move(type), builder_.device_of(stack));
  }

  PlanBuilder& builder_;
  const spmd::Instruction& instruction_;
  Line line_;
  /// By the sender's leader.
  std::map<int, Outbox> outboxes_;
  /// By receiver, until the second leg has been started. And by leader, what the first leg brings.
  std::map<int, Rails> rails_;
  std::map<int, ValueId> halfway_;
  std::vector<Arrival> arrivals_;
};

/// The one device that has all that a receiver needs, as it needs it. -1 if there is none.
int only_source(const Line& line, int receiver) {
  const Shards& sources = *line.from.shards;
  const Shard& own = line.grid.shard(receiver, line.axis);
  if (line.kind == CollectiveKind::kSend) {
    const auto found = std::ranges::lower_bound(sources, own.begin, {}, &Shard::begin);
    return found != sources.end() && found->begin == own.begin && found->end == own.end ? line.source(*found, receiver)
                                                                                        : -1;
  }
  if (std::ranges::binary_search(sources, Shard{own.device})) return receiver;
  return line.source(sources[line.grid.place(receiver, line.axis) % sources.size()], receiver);
}

/// A send or a broadcast. A transfer keeps its source's strides, and can be put among a pipeline's others.
void transfer_from_only_sources(PlanBuilder& builder, const spmd::Instruction& instruction, const Line& line) {
  const ValueId result = instruction.results.front();
  for (const int leader : builder.leaders_of(line.grid)) {
    const int source = only_source(line, leader);
    for (const int member : builder.members_of(leader)) {
      const int own = only_source(line, member);
      if (builder.leader_of(own) != builder.leader_of(source) || (own == member) != (source == leader))
        throw UnlikeDevices();
    }
    ValueId part = builder.part(instruction.operands.front(), source);
    if (source != leader) part = builder.transfer(part, leader, [&](int member) { return only_source(line, member); });
    builder.part(result, leader) = part;
  }
}

}  // namespace

bool can_pull(const PlanBuilder& builder, const spmd::Instruction& instruction) {
  const Line line(builder, instruction);
  if (!builder.cluster.has_collectives() || instruction.operands.size() != instruction.results.size()) return false;
  if (line.kind == CollectiveKind::kScatter) return line.from.shards->size() == 1;
  return line.kind != CollectiveKind::kSend ||
         std::ranges::all_of(line.grid.devices, [&](int receiver) { return only_source(line, receiver) >= 0; });
}

LaterSteps start_pulls(PlanBuilder& builder, const spmd::Instruction& instruction) {
  if (const Line line(builder, instruction); line.kind <= CollectiveKind::kBroadcast) {
    transfer_from_only_sources(builder, instruction, line);
    return {};
  }
  const auto lowering = std::make_shared<PullLowering>(builder, instruction);
  lowering->start();
  LaterSteps later{.finish = [lowering] { lowering->finish(); }};
  if (lowering->needs_relay()) later.relay = [lowering] { lowering->relay(); };
  return later;
}

}  // namespace tutti
