#include "backend/device/pinned.h"

#include <ATen/Context.h>
#include <c10/core/impl/alloc_cpu.h>

#include <functional>
#include <map>
#include <mutex>

#include "devices/fork_safe_mutex.h"

namespace tutti {
namespace {

class HostBlocks final : public c10::Allocator {
 public:
  static HostBlocks& get() {
    static auto* const blocks = new HostBlocks;
    return *blocks;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = c10::alloc_cpu(bytes);
    if (block != nullptr) {
      const std::scoped_lock lock(mutex_);
      sizes_.emplace(reinterpret_cast<uintptr_t>(block), bytes);
    }
    return {block, block, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  bool contains(const void* pointer) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const std::scoped_lock lock(mutex_);
    const auto block = sizes_.lower_bound(address);
    return block != sizes_.end() && address - block->first < block->second;
  }

 private:
  static void release(void* block) {
    {
      const std::scoped_lock lock(get().mutex_);
      get().sizes_.erase(reinterpret_cast<uintptr_t>(block));
    }
    c10::free_cpu(block);
  }

  ForkSafeMutex mutex_;
  std::map<uintptr_t, size_t, std::greater<>> sizes_;
};

}  // namespace

c10::Allocator* pinned_allocator() {
  return at::hasCUDA() ? at::globalContext().getPinnedMemoryAllocator(at::kCUDA) : &HostBlocks::get();
}

bool is_pinned(const void* address) {
  return HostBlocks::get().contains(address) || at::globalContext().isPinnedPtr(address, at::kCUDA);
}

}  // namespace tutti
