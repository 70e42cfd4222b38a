#include "runtime/exec/parts.h"

#include <algorithm>
#include <array>

#include "runtime/boxed.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

bool is_first_along(const Sharding& sharding, size_t part, int axis) {
  return &sharding.shard(part, axis) == sharding.axes[axis].shards.data();
}

/// The inner axis's sharded dimension, within one row's shard.
ShardDim inner_dim(const Sharding& sharding, size_t part) {
  const auto& [outer, inner] = sharding.axes;
  if (outer.kind != Placement::Kind::kShard) return inner.shard_dim;
  return within_shard(inner.shard_dim, outer.shard_dim, sharding.shard(part, kOuter));
}

at::Tensor assemble_axis(at::TensorList tensors, const Placement& placement, const ShardDim& shard_dim, bool may_view) {
  if (placement.kind == Placement::Kind::kShard) return concat(tensors, shard_dim, may_view);
  at::Tensor total = tensors.front();
  if (placement.kind == Placement::Kind::kReplicate || tensors.size() == 1) return total;
  const BoxedCall reduce({reducer_of(placement.reduce), {{"self", Operand{0}}, {"other", Operand{1}}}});
  for (const at::Tensor& other : tensors.slice(1)) total = reduce(std::array{total, other}, {}).front();
  return total;
}

}  // namespace

bool makes_up_value(const Sharding& sharding, size_t part) {
  return std::ranges::all_of(kMeshAxes, [&](int axis) {
    return sharding.axes[axis].kind != Placement::Kind::kReplicate || is_first_along(sharding, part, axis);
  });
}

at::Tensor assemble(std::vector<at::Tensor> tensors, const Sharding& sharding, const Type& type, bool may_view) {
  const auto& [outer, inner] = sharding.axes;
  const size_t width = inner.shards.size();
  std::vector<at::Tensor> rows;
  for (size_t part = 0; part < tensors.size() && makes_up_value(sharding, part); part += width)
    rows.push_back(
        assemble_axis(at::TensorList(tensors).slice(part, width), inner, inner_dim(sharding, part), may_view));
  tensors.clear();
  at::Tensor whole = assemble_axis(rows, outer, outer.shard_dim, may_view);
  if (outer.kind == Placement::Kind::kPartial || inner.kind == Placement::Kind::kPartial)
    whole = whole.to(to_aten(type.dtype));
  return in_order(whole, type.order);
}

at::Tensor part_of(const at::Tensor& whole, const Sharding& sharding, size_t part) {
  at::Tensor tensor = whole;
  for (const int axis : kMeshAxes) {
    const Placement& placement = sharding.axes[axis];
    const Shard& shard = sharding.shard(part, axis);
    if (placement.kind == Placement::Kind::kShard)
      tensor = narrow(tensor, axis == kOuter ? placement.shard_dim : inner_dim(sharding, part), shard.begin, shard.end);
    if (placement.kind != Placement::Kind::kPartial) continue;
    if (placement.reduce == Reduce::kSum && !is_first_along(sharding, part, axis))
      tensor = tensor.new_zeros(tensor.sizes());
    tensor = tensor.to(to_aten(partial_type(type_of(tensor), placement.reduce).dtype));
  }
  return tensor;
}

}  // namespace tutti
