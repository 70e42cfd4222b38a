#include <algorithm>
#include <map>
#include <utility>

#include "plan/lower/collectives.h"

namespace tutti {
namespace {

class Expansion {
 public:
  Expansion(PlanBuilder& builder, const spmd::Instruction& instruction)
      : builder_(builder),
        cluster_(builder.cluster),
        line_(builder, instruction),
        operands_(instruction.operands),
        result_(instruction.results.front()) {}

  void run() && {
    for (const int receiver : line_.grid.devices) {
      if (builder_.members_of(builder_.leader_of(receiver)).size() > 1) throw UnlikeDevices();
      receiver_ = receiver;
      const ValueId part = receive();
      builder_.part(result_, receiver) = part;
    }
  }

 private:
  struct Source {
    ValueId part;
    Shard shard;
  };

  /// In the order of their ranges, or of their devices.
  std::vector<Source> sources() const {
    std::vector<Source> all;
    for (const ValueId operand : operands_) {
      for (const Shard& shard : *builder_.program.values[operand].sharding[line_.axis].shards) {
        const int device = line_.source(shard, receiver_);
        if (builder_.members_of(builder_.leader_of(device)).size() > 1) throw UnlikeDevices();
        all.push_back({builder_.part(operand, device), shard});
      }
    }
    return all;
  }

  ShardDim local(const PlacementView& placement) const {
    return builder_.local_dim(placement.shard_dim, result_, receiver_, line_.axis);
  }

  const Shard& range() const { return line_.grid.shard(receiver_, line_.axis); }

  /// What the receiver needs of a source's tensor, on the source.
  ValueId own_range_of(ValueId part) {
    return line_.to.is_sharded() ? builder_.narrow(part, local(line_.to), range()) : part;
  }

  ValueId receive() {
    const std::vector<Source> all = sources();
    std::vector<ValueId> parts;
    switch (line_.kind) {
      case CollectiveKind::kBroadcast:
        return distribute(nearest(all));
      case CollectiveKind::kScatter:
        return builder_.transfer(own_range_of(nearest(all)), receiver_);
      case CollectiveKind::kSend:
        return with_new_range(all);
      case CollectiveKind::kAllGather:
        for (const Source& source : all) parts.push_back(distribute(source.part));
        return concat(std::move(parts), local(line_.from));
      case CollectiveKind::kAllToAll:
        for (const Source& source : all) parts.push_back(builder_.transfer(own_range_of(source.part), receiver_));
        return concat(std::move(parts), local(line_.from));
      case CollectiveKind::kReduceScatter:
      case CollectiveKind::kAllReduce:
        break;
    }
    for (const Source& source : all) parts.push_back(own_range_of(source.part));
    return reduce(parts);
  }

  ValueId nearest(const std::vector<Source>& copies) const {
    std::vector<ValueId> near;
    for (const Source& copy : copies) {
      if (builder_.device_of(copy.part) == receiver_) return copy.part;
      if (!cluster_.crosses(builder_.device_of(copy.part), receiver_)) near.push_back(copy.part);
    }
    return near.empty() ? copies[receiver_ % copies.size()].part : near[receiver_ % near.size()];
  }

  /// Each source sends only what it has of the receiver's range.
  ValueId with_new_range(const std::vector<Source>& all) {
    std::vector<ValueId> parts;
    ShardDim within = local(line_.from);
    for (const auto& [part, own] : all) {
      if (own.begin >= range().end || range().begin >= own.end) continue;
      const Shard overlap{0, std::max(own.begin, range().begin) - own.begin,
                          std::min(own.end, range().end) - own.begin};
      within.size = own.length();
      parts.push_back(builder_.transfer(builder_.narrow(part, within, overlap), receiver_));
    }
    within.size = range().length();
    return concat(std::move(parts), within);
  }

  ValueId concat(std::vector<ValueId> parts, const ShardDim& along) {
    if (parts.size() == 1) return parts.front();
    Operands operands(parts.size());
    for (int i = 0; i < std::ssize(parts); ++i) operands[i].index = i;
    Node node{OpKind::kConcat, {{"shards", std::move(operands)}, {"shard_dim", to_ints(along)}}};
    const spmd::Value& result = builder_.program.values[result_];
    const bool side_by_side = cluster_.shared_memory && line_.kind == CollectiveKind::kAllGather && result.is_input &&
                              along.outer == 1 &&
                              builder_.grid_of(operands_.front()).shards[1 - line_.axis]->size() == 1;
    if (!side_by_side) node.work = Work::kMemoryBound;
    return builder_.emit(std::move(node), std::move(parts), builder_.local_type(result_, receiver_), receiver_);
  }

  /// What several devices of another machine need crosses once, and the one that gets it passes it on. They take turns.
  ValueId distribute(ValueId part) {
    const int from = builder_.device_of(part);
    if (!cluster_.crosses(from, receiver_)) return builder_.transfer(part, receiver_);
    const auto [landed, is_new] = landed_.try_emplace({part, cluster_.rank_of(receiver_)});
    if (is_new) {
      std::vector<int> there;
      for (const Shard& shard : *line_.to.shards) {
        if (!cluster_.crosses(line_.source(shard, receiver_), receiver_))
          there.push_back(line_.source(shard, receiver_));
      }
      landed->second = builder_.transfer(part, there[from % there.size()]);
    }
    return builder_.transfer(landed->second, receiver_);
  }

  /// In the order of the devices, so that every run gets the same bits.
  ValueId reduce(std::span<const ValueId> partials) {
    const auto add = [&](ValueId total, ValueId part, int device) {
      return builder_.accumulate(total, builder_.transfer(part, device), line_.from.reduce);
    };
    ValueId total = kNoValue;
    while (!partials.empty()) {
      const int first = builder_.device_of(partials.front());
      const auto is_elsewhere = [&](ValueId part) { return cluster_.crosses(first, builder_.device_of(part)); };
      const auto count = std::ranges::find_if(partials, is_elsewhere) - partials.begin();
      const int collector = cluster_.crosses(first, receiver_)
                                ? builder_.device_of(partials[line_.grid.place(receiver_, line_.axis) % count])
                                : receiver_;
      ValueId subtotal = kNoValue;
      for (const ValueId part : partials.first(count)) subtotal = add(subtotal, part, collector);
      total = add(total, subtotal, receiver_);
      partials = partials.subspan(count);
    }
    return total;
  }

  PlanBuilder& builder_;
  const Cluster& cluster_;
  Line line_;
  const std::vector<ValueId>& operands_;
  ValueId result_;
  int receiver_ = 0;
  /// By part and machine: its copy there.
  std::map<std::pair<ValueId, int>, ValueId> landed_;
};

}  // namespace

Line::Line(const PlanBuilder& builder, const spmd::Instruction& instruction)
    : kind(instruction.as<spmd::Collective>()->kind),
      axis(instruction.as<spmd::Collective>()->axis),
      from(builder.program.values[instruction.operands.front()].sharding[axis]),
      to(builder.program.values[instruction.results.front()].sharding[axis]),
      grid(builder.grid_of(instruction.results.front())) {}

void expand_into_transfers(PlanBuilder& builder, const spmd::Instruction& instruction) {
  Expansion(builder, instruction).run();
}

}  // namespace tutti
