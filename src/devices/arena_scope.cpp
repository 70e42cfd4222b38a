// ATen's kernels allocate their own results and workspaces, so the only way to give them an arena's memory is to
// stand in for the process's CPU allocator.
#include <c10/core/CPUAllocator.h>

#include <array>
#include <cstdio>
#include <new>
#include <string>

#include "devices/arena.h"
#include "tutti/error.h"

namespace tutti {
namespace {

constinit thread_local Arena* current_arena = nullptr;
/// Written once, before ours is installed.
constinit c10::Allocator* previous_allocator = nullptr;

std::string describe(size_t bytes) {
  std::array<char, 64> text{};
  std::snprintf(text.data(), text.size(), "%.2f GiB (%zu bytes)", static_cast<double>(bytes) / (1 << 30), bytes);
  return text.data();
}

class HostAllocator final : public c10::Allocator {
 public:
  /// Never destroyed or uninstalled: storages point to their allocator until the process ends.
  static void install() {
    [[maybe_unused]] static const HostAllocator* const instance = [] {
      previous_allocator = c10::GetCPUAllocator();
      auto* const allocator = new HostAllocator;
      // c10 ignores a priority below that of the present allocator, and doesn't tell what that is.
      for (int priority = 0; priority <= UINT8_MAX && c10::GetCPUAllocator() != allocator; ++priority) {
        c10::SetCPUAllocator(allocator, static_cast<uint8_t>(priority));
      }
      return allocator;
    }();
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (current_arena == nullptr || bytes == 0) return previous_allocator->allocate(bytes);
    try {
      void* const block = current_arena->allocate(bytes);
      return {block, block, &release, c10::Device(c10::DeviceType::CPU)};
    } catch (const std::bad_alloc&) {
      throw OutOfMemoryError("the host has no room for a tensor of " + describe(bytes) +
                             ". Use a smaller batch or model.");
    }
  }

  /// oneDNN keeps bare pointers and frees them through whichever allocator is installed by then, on any thread.
  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return data.get_deleter() == &release || previous_allocator->is_simple_data_ptr(data);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    previous_allocator->copy_data(to, from, bytes);
  }

 private:
  static void release(void* block) {
    if (!Arena::release(block)) previous_allocator->raw_deallocate(block);
  }
};

}  // namespace

ArenaScope::ArenaScope(Arena& arena) : outer_(current_arena) {
  HostAllocator::install();
  current_arena = &arena;
}

ArenaScope::~ArenaScope() { current_arena = outer_; }

}  // namespace tutti
