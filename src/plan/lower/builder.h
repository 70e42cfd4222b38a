// Appends the nodes of single devices to a plan's program. Its values are called parts here, and the SPMD program's
// values.
#pragma once

#include <exception>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "plan/lower/grid.h"

namespace tutti {

/// Thrown if the devices of a group turn out to need different nodes.
struct UnlikeDevices : std::exception {};

class PlanBuilder {
 public:
  /// The plan has its groups, and is otherwise empty.
  PlanBuilder(const spmd::Program& source, const Cluster& devices, Grids& known_grids, Plan& plan);

  /// The devices of the grid for which nodes are written.
  const std::vector<int>& leaders_of(const Grid& grid);
  /// The devices that a leader stands for.
  std::span<const int> members_of(int leader) const;
  bool has_shared_groups() const { return has_shared_groups_; }
  int leader_of(int device) const { return plan_.groups.leader_of(device); }

  const Grid& grid_of(ValueId value) const { return grids.of(program.values[value].sharding); }
  /// The type of a device's tensor.
  Type local_type(ValueId value, int device) const;
  /// What `shard_dim` is in a device's tensor of the value, which may be sharded along the axis that is not `axis`.
  ShardDim local_dim(const ShardDim& shard_dim, ValueId value, int device, int axis) const;

  /// The value's tensor on the device's leader.
  ValueId& part(ValueId value, int device);
  const Type& type_of(ValueId part) const { return plan_.program.values[part]; }
  int device_of(ValueId part) const { return parts_[part].device; }

  ValueId new_part(Type type, int device);
  /// Gives the node the present origin.
  void append(Node node);
  /// For a node with one result.
  ValueId emit(Node node, std::vector<ValueId> inputs, Type type, int device);
  ValueId emit_view(Node node, ValueId operand, Type type);

  /// Gives the node the arguments that `of` returns for its leader, and notes those of the group's other devices.
  void vary(Node& node, int leader, const std::function<std::vector<Arg>(int device)>& of);

  /// The part itself if the range is all of it. `range_of` is asked for the devices that `leader` stands for.
  ValueId narrow(ValueId part, const ShardDim& shard_dim, int leader, const std::function<Shard(int)>& range_of);
  ValueId narrow(ValueId part, const ShardDim& shard_dim, const Shard& range);
  /// The part itself if it has that dtype.
  ValueId convert(ValueId part, DType dtype);
  /// `total` may be `kNoValue`.
  ValueId accumulate(ValueId total, ValueId part, Reduce reduce);
  ValueId zeros(const Type& type, int device);

  /// With `in_order`, its elements lie as its type says, and it is sent afresh.
  ValueId send(ValueId part, bool in_order);
  /// The part itself if it is there. `source_of` gives the sender for each device that `device` stands for.
  ValueId transfer(ValueId part, int device, const std::function<int(int)>& source_of = {});

  const spmd::Program& program;
  const Cluster& cluster;
  Grids& grids;
  Origin origin{};

 private:
  struct Facts {
    int device = 0;
    /// Its elements fill their memory.
    bool is_dense = true;
    ValueId sent = kNoValue;
  };

  Plan& plan_;
  bool has_shared_groups_ = plan_.groups.has_shared();
  std::vector<int> everyone_;
  /// For the host and then for each leader, its place among a value's parts.
  std::vector<int> slot_;
  size_t slots_ = 1;
  std::vector<ValueId> of_values_;
  std::vector<Facts> parts_;
  std::map<const Grid*, std::vector<int>> leaders_;
};

}  // namespace tutti
