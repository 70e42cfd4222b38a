#include "runtime/exec/distributed_buffer.h"

#include <algorithm>
#include <utility>

#include "distributed/transport/workers.h"
#include "runtime/data.h"
#include "runtime/exec/parts.h"
#include "runtime/tensors.h"
#include "tutti/error.h"

namespace tutti {
namespace {

bool shares_memory(const Parts& parts) { return !parts.hardware || parts.hardware->cluster().shared_memory; }

/// Starts a copy of one part to the host.
Arrival fetch_part(const Parts& parts, size_t part, const Type& type, WaitPolicy wait_policy) {
  const int index = parts.sharding.device(part);
  const Hardware& hardware = *parts.hardware;
  if (!parts.computed.empty()) wait_policy(parts.computed[part], hardware.name(index));
  if (!hardware.is_local(index)) {
    return hardware.workers()->fetch(parts.tensors[part], static_cast<int>(part), hardware.cluster().rank_of(index),
                                     parts.sharding.part_type(type, part));
  }
  return download(hardware.device(index), parts.tensors[part], hardware.reading_stream(index));
}

/// Brings the tensors that make up the value to the host.
void download_all(Parts& parts, const Type& type, WaitPolicy wait_policy) {
  if (parts.sharding.offloaded) return;
  // A replay overwrites what nothing holds.
  const std::vector<at::Tensor> sources = parts.tensors;
  std::vector<std::pair<Event, int>> copies;
  int index = 0;
  try {
    for (size_t part = 0; part < parts.tensors.size(); ++part) {
      index = parts.sharding.device(part);
      const bool is_on_host = parts.hardware->is_local(index) && !parts.hardware->device(index).stream();
      if (is_on_host || !makes_up_value(parts.sharding, part)) continue;
      Arrival arrival = fetch_part(parts, part, type, wait_policy);
      parts.tensors[part] = std::move(arrival.tensor);
      copies.emplace_back(std::move(arrival.done), index);
    }
    for (const auto& [done, device] : copies) wait_policy(done, parts.hardware->name(index = device));
  } catch (const c10::Error& error) {
    throw DeviceError("reading a tensor from " + parts.hardware->name(index) + " failed: " + message_of(error));
  }
}

at::Tensor whole_on_host(Parts parts, const Type& type, WaitPolicy wait_policy) {
  if (!shares_memory(parts)) download_all(parts, type, wait_policy);
  return assemble(std::move(parts.tensors), parts.sharding, type, true);
}

/// Narrows the parts and their type to the rows of the outermost dimension that have the elements from `begin` up to
/// `end`. Returns the place of their first element, or none if the shards do not lie so.
std::optional<int64_t> keep_rows(Parts& parts, Type& type, int64_t begin, int64_t end) {
  const Ints strides = dense_strides(type.shape, type.order);
  int dim = 0;
  for (int other = 0; other < type.rank(); ++other) {
    if (strides[other] * type.shape[other] == type.numel() && type.shape[other] > 1) dim = other;
  }
  const auto cuts_rows = [&](const Placement& placement) {
    return placement.kind == Placement::Kind::kShard && placement.shard_dim.dim == dim;
  };
  Placement& outer = parts.sharding.axes[kOuter];
  const bool is_cut = std::ranges::any_of(parts.sharding.axes, cuts_rows);
  if (is_cut && (!parts.sharding.has_one_axis() || !cuts_rows(outer) || outer.shard_dim.outer != 1))
    return std::nullopt;
  const int64_t unit = is_cut ? outer.shard_dim.inner : 1;
  const int64_t first = begin / strides[dim] / unit;
  const int64_t last = (end - 1) / strides[dim] / unit + 1;
  type.shape[dim] = (last - first) * unit;
  const Parts all = std::exchange(parts, {parts.sharding, {}, parts.hardware});
  if (is_cut) {
    outer.shards.clear();
    outer.shard_dim.size = last - first;
  }
  for (size_t part = 0; part < all.tensors.size(); ++part) {
    const Shard own = is_cut ? all.sharding.shard(part, kOuter) : Shard{0, 0, last};
    const Shard kept{own.device, std::max(own.begin, first), std::min(own.end, last)};
    if (kept.length() <= 0) continue;
    if (is_cut) outer.shards.push_back({own.device, kept.begin - first, kept.end - first});
    parts.tensors.push_back(all.tensors[part].narrow(dim, (kept.begin - own.begin) * unit, kept.length() * unit));
    // Only dense tensors are copied from a device.
    if (!shares_memory(all) && !parts.tensors.back().is_non_overlapping_and_dense()) return std::nullopt;
    if (!all.computed.empty()) parts.computed.push_back(all.computed[part]);
  }
  return first * unit * strides[dim];
}

/// A copy of a tensor that is on the device or on the host, on the device or in its pinned memory.
at::Tensor copied_for(Device& device, const at::Tensor& tensor, const Type& type, bool is_offloaded) {
  at::Tensor copy;
  device.visit([&] { copy = is_offloaded ? pinned_tensor(device, type).copy_(tensor, true) : put(device, tensor); });
  device.record_event().wait();
  return copy;
}

/// Undefined if no part is on another machine.
at::Tensor new_remote_handle(const Sharding& sharding, const Hardware& hardware) {
  Workers* const workers = hardware.workers();
  if (workers == nullptr) return {};
  const auto [first, last] = hardware.cluster().ranks_of(sharding.devices());
  return last > 0 ? workers->remote_handle(workers->reserve(1), first, last) : at::Tensor();
}

Parts distribute(const at::Tensor& whole, const Sharding& sharding, const std::shared_ptr<Hardware>& hardware) {
  Parts parts{sharding, {}, sharding.on_host() ? nullptr : hardware};
  const at::Tensor remote = parts.hardware ? new_remote_handle(sharding, *hardware) : at::Tensor();
  for (size_t index = 0; index < sharding.parts(); ++index) {
    const int home = sharding.device(index);
    at::Tensor part = part_of(whole, sharding, index);
    const auto is_repeated = [&](int axis) {
      return sharding.axes[axis].kind != Placement::Kind::kShard &&
             &sharding.shard(index, axis) != sharding.axes[axis].shards.data();
    };
    // Each part has memory of its own.
    if (shares_memory(parts) && part.is_alias_of(whole) && std::ranges::any_of(kMeshAxes, is_repeated))
      part = part.clone();
    if (parts.hardware && !hardware->is_local(home)) {
      const Type type = type_of(part);
      hardware->workers()->put(remote, static_cast<int>(index), hardware->cluster().rank_of(home), home,
                               in_order(part, type.order), type);
      part = remote;
    } else if (!shares_memory(parts)) {
      part = copied_for(hardware->device(home), part, sharding.part_type(type_of(whole), index), sharding.offloaded);
    }
    parts.tensors.push_back(std::move(part));
  }
  return parts;
}

}  // namespace

std::shared_ptr<DistributedBuffer> DistributedBuffer::on_host(const at::Tensor& tensor) {
  auto buffer = std::make_shared<DistributedBuffer>(type_of(tensor), Sharding::whole(kHost), 0);
  buffer->set({.tensors = {tensor}});
  return buffer;
}

std::shared_ptr<DistributedBuffer> DistributedBuffer::to_be_loaded(const at::Tensor& tensor, wire::Recipe recipe) {
  std::shared_ptr<DistributedBuffer> buffer = on_host(tensor);
  buffer->batch_ = std::make_unique<Batch>(std::move(recipe));
  buffer->batch_->unfilled = tensor;
  return buffer;
}

void DistributedBuffer::fill() const {
  if (!batch_) return;
  const std::scoped_lock lock(batch_->mutex);
  if (batch_->unfilled.defined()) load_all_rows(batch_->recipe, batch_->unfilled);
  batch_->unfilled.reset();
}

const Sharding& DistributedBuffer::planned(uint64_t pool) const {
  static const Sharding* const host = new Sharding(Sharding::whole(kHost));
  return pool == pool_ ? *planned_ : *host;
}

void DistributedBuffer::replan(Sharding sharding, uint64_t pool) {
  planned_ = std::make_shared<const Sharding>(std::move(sharding));
  pool_ = pool;
}

void DistributedBuffer::set(Parts parts) {
  const std::scoped_lock lock(mutex_);
  std::swap(parts_, parts);
  ready_.store(true, std::memory_order_release);
}

void DistributedBuffer::set_blank() {
  is_blank_ = true;
  set({});
}

void DistributedBuffer::fail(FailureRef failure) {
  const std::scoped_lock lock(mutex_);
  is_blank_ = false;
  failure_ = std::move(failure);
  is_troubled_ = true;
  parts_ = {};
  ready_.store(true, std::memory_order_release);
}

Events DistributedBuffer::pending() const {
  const std::scoped_lock lock(mutex_);
  return parts_.computed;
}

void DistributedBuffer::mark_computed() {
  const std::scoped_lock lock(mutex_);
  if (relocations_ > 0)
    --relocations_;
  else
    parts_.computed.clear();
}

at::Tensor DistributedBuffer::part_in(const c10::Storage& storage) const {
  const std::scoped_lock lock(mutex_);
  const auto part =
      std::ranges::find_if(parts_.tensors, [&](const at::Tensor& each) { return each.storage().is_alias_of(storage); });
  return part != parts_.tensors.end() ? *part : at::Tensor();
}

bool DistributedBuffer::relocate(const at::Tensor& part, const at::Tensor& copy, const Event& copied) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(parts_.tensors, [&](const at::Tensor& each) { return each.is_same(part); });
  if (found == parts_.tensors.end()) return false;
  if (!parts_.computed.empty()) ++relocations_;
  parts_.computed.resize(parts_.tensors.size());
  parts_.computed[found - parts_.tensors.begin()] = copied;
  *found = copy;
  return true;
}

FailureRef DistributedBuffer::failure() const {
  if (!is_troubled_) return nullptr;
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void DistributedBuffer::make_stale(NoticeRef notice) {
  const std::scoped_lock lock(mutex_);
  staleness_ = std::move(notice);
  is_troubled_ = true;
}

NoticeRef DistributedBuffer::staleness() const {
  if (!is_troubled_) return nullptr;
  const std::scoped_lock lock(mutex_);
  return staleness_ && !staleness_->is_heard ? staleness_ : nullptr;
}

Sharding DistributedBuffer::sharding_on(const Hardware& hardware) const {
  const std::scoped_lock lock(mutex_);
  return parts_.hardware.get() == &hardware ? parts_.sharding : Sharding::whole(kHost);
}

Parts DistributedBuffer::snapshot() const {
  if (is_blank_) return {.tensors = {zeros_of(*type_)}};
  fill();
  const std::scoped_lock lock(mutex_);
  if (failure_) failure_->raise("this tensor was never computed, because ");
  return parts_;
}

bool DistributedBuffer::is_at(const Sharding& sharding, const Hardware& hardware) const {
  const std::scoped_lock lock(mutex_);
  return parts_.sharding == sharding && (sharding.on_host() || parts_.hardware.get() == &hardware);
}

void DistributedBuffer::move_to_host(WaitPolicy wait_policy) {
  Parts parts = snapshot();
  if (shares_memory(parts) || parts.tensors.empty()) return;
  const bool is_pinned =
      (parts.sharding.has_one_axis() && parts.sharding.axes[kOuter].kind == Placement::Kind::kReplicate) ||
      parts.tensors.size() == 1;
  const at::Tensor whole = whole_on_host(std::move(parts), *type_, wait_policy);
  set({.tensors = {is_pinned ? whole.clone() : whole}});
}

void DistributedBuffer::leave(const c10::StorageImpl* storage) {
  const std::scoped_lock lock(mutex_);
  if (parts_.tensors.size() == 1 && parts_.tensors.front().storage().unsafeGetStorageImpl() == storage)
    parts_.tensors.front() = parts_.tensors.front().clone();
}

std::vector<at::Tensor> DistributedBuffer::parts(const Sharding& sharding, const std::shared_ptr<Hardware>& hardware,
                                                 bool side_by_side) {
  fill();
  {
    const std::scoped_lock lock(mutex_);
    const bool apart = side_by_side && shares_memory(parts_) && sharding.axes[kOuter].shard_dim.outer == 1 &&
                       parts_.sharding == sharding &&
                       !concat_in_place(parts_.tensors, sharding.axes[kOuter].shard_dim).defined();
    const bool is_there = parts_.sharding == sharding && (sharding.on_host() || parts_.hardware == hardware);
    if (is_there && !apart && !failure_) return parts_.tensors;
  }
  if (Parts parts = snapshot(); parts.hardware == hardware && parts.sharding.axes == sharding.axes &&
                                parts.sharding.offloaded != sharding.offloaded) {
    for (size_t part = 0; part < parts.tensors.size(); ++part) {
      parts.tensors[part] = copied_for(hardware->device(sharding.device(part)), parts.tensors[part],
                                       sharding.part_type(*type_, part), sharding.offloaded);
    }
    set({sharding, parts.tensors, hardware});
    return parts.tensors;
  }
  move_to_host(wait_forever);
  const Parts moved = distribute(whole_on_host(snapshot(), *type_, wait_forever), sharding, hardware);
  set(moved);
  return moved.tensors;
}

Parts DistributedBuffer::release() {
  fill();
  const std::scoped_lock lock(mutex_);
  return std::exchange(parts_, {});
}

at::Tensor DistributedBuffer::whole(WaitPolicy wait_policy) {
  const Parts parts = snapshot();
  at::Tensor result = whole_on_host(parts, *type_, wait_policy);
  // Someone who reads a tensor element by element pays for joining it only once.
  const Placement& outer = parts.sharding.axes[kOuter];
  if (shares_memory(parts) && parts.sharding.has_one_axis() && outer.kind == Placement::Kind::kShard &&
      is_contiguous(*type_, outer.shard_dim)) {
    const std::scoped_lock lock(mutex_);
    if (!parts_.tensors.empty() && parts_.tensors.front().is_same(parts.tensors.front())) {
      parts_ = distribute(result, parts.sharding, parts.hardware);
    }
  }
  return result;
}

DistributedBuffer::Stretch DistributedBuffer::stretch(int64_t begin, int64_t end, WaitPolicy wait_policy) {
  constexpr int64_t kLeastBytesSpared = 1 << 14;
  if ((type_->numel() - (end - begin)) * item_size(type_->dtype) < kLeastBytesSpared) return {whole(wait_policy)};
  Parts parts = snapshot();
  Type type = *type_;
  const bool is_local = !parts.hardware || parts.hardware->cluster().ranks() == 1;
  const std::optional<int64_t> first = is_local ? keep_rows(parts, type, begin, end) : std::nullopt;
  return first ? Stretch{whole_on_host(std::move(parts), type, wait_policy), *first} : Stretch{whole(wait_policy)};
}

}  // namespace tutti
