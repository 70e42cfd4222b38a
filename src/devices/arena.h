// Recycled host memory, so that a steady step takes no fresh pages from the OS.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace tutti {

/// One CPU device's memory. Any thread may call anything. Blocks may outlive their arena.
class Arena {
 public:
  Arena();
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// A block aligned to 64 bytes. Throws `std::bad_alloc`.
  void* allocate(size_t bytes);

  /// Returns a block to the arena that made it. False if no arena did.
  static bool release(void* block);

  /// The most bytes that were in use at once since `reset_peak`.
  int64_t peak_bytes() const;
  void reset_peak();

  /// The address space that it holds now, used or not.
  int64_t mapped_bytes() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// While one lives, the CPU tensors that its thread makes take their memory from `arena`. Scopes nest.
/// Other threads' tensors are not affected.
class ArenaScope {
 public:
  explicit ArenaScope(Arena& arena);
  ~ArenaScope();
  ArenaScope(const ArenaScope&) = delete;
  ArenaScope& operator=(const ArenaScope&) = delete;

 private:
  Arena* outer_;
};

}  // namespace tutti
