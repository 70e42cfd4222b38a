// What the recorder's tensors are made of.
#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <optional>
#include <vector>

#include "ir/graph.h"
#include "runtime/exec/memory_tracker.h"

namespace tutti {

/// The contents of a storage at one time. The context's lock guards it.
///
/// Holding one keeps it alive: a pending op whose results nobody holds never runs, and a launch may overwrite a value
/// that nobody else holds.
struct Value {
  std::shared_ptr<const Type> type;
  /// Null until it is launched.
  std::shared_ptr<DistributedBuffer> buffer{};
  /// Counts it against its devices' memory.
  std::shared_ptr<MemoryTracker::Entry> entry{};
  /// The same contents, computed for a read that left its op pending.
  std::shared_ptr<Value> preview{};
  uint64_t serial = next_serial();
  /// Until it is launched: the value that it took the place of in its storage, which comes back if it is dropped.
  std::shared_ptr<Value> predecessor{};
  /// Some storage holds it, or once did.
  bool in_storage = false;
  /// A view node made it, so it may keep much more alive than itself.
  bool is_view = false;
  /// It was written in place, unseen by autograd, after a backward pass.
  bool is_update = false;
  /// A backward pass made it, or its storage's first version.
  bool is_gradient = false;
  /// The address of its storage, if that is a parameter's.
  const void* parameter = nullptr;
  /// The same for any storage, once it has been launched and is read again.
  const void* storage = nullptr;
  int pin = kUnpinned;
  /// How many launches have read it, or -1 once one has moved it.
  int launches = 0;
  /// A launch that autograd tracks has read it, so it lies where training wants it.
  bool is_placed = false;
  /// Scratch for the launch that is being put together.
  bool needed = false;
  int uses = 0;
  ValueId id = kNoValue;

  static uint64_t next_serial();
};
using ValueRef = std::shared_ptr<Value>;

ValueRef value_of(std::shared_ptr<DistributedBuffer> buffer);

/// What a tutti storage holds in place of memory. Its value is dense, and fills the storage from its start.
struct StorageHandle {
  /// Null until something is written.
  ValueRef value;
  /// The device on which the user wants it.
  int pin = kUnpinned;
};

/// Throws unless the storage is tutti's own.
StorageHandle& storage_handle_of(const c10::Storage& storage);

/// The allocator of tutti's storages. Their addresses are distinct, but point to no memory.
c10::Allocator* storage_allocator();

/// Changes the storage's size and keeps its contents.
void resize_storage(const c10::Storage& storage, size_t bytes);

/// True in a process that was forked from one whose pool had started. It has none of the pool's threads.
bool in_forked_child();
void watch_for_forks();

}  // namespace tutti
