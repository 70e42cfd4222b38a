#include "devices/arena_segments.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <new>

namespace tutti {
namespace {

// The owner of each unit of address space, in a two-level table. Linux maps nothing above 48 bits unless asked to.
// Leaves are never freed, so a reader needs no lock.
constexpr size_t kUnitsPerLeaf = size_t{1} << 14;
constexpr size_t kLeaves = (size_t{1} << 48) / kSegmentUnit / kUnitsPerLeaf;
using Leaf = std::array<std::atomic<void*>, kUnitsPerLeaf>;
constinit std::array<std::atomic<Leaf*>, kLeaves> leaves{};

size_t unit_of(const void* address) { return reinterpret_cast<uintptr_t>(address) / kSegmentUnit; }

bool make_leaves(const std::byte* start, size_t bytes) {
  const size_t last = unit_of(start + bytes - 1) / kUnitsPerLeaf;
  if (last >= kLeaves) return false;
  for (size_t index = unit_of(start) / kUnitsPerLeaf; index <= last; ++index) {
    if (leaves[index].load() != nullptr) continue;
    Leaf* const leaf = new (std::nothrow) Leaf{};
    if (leaf == nullptr) return false;
    if (Leaf* none = nullptr; !leaves[index].compare_exchange_strong(none, leaf)) delete leaf;
  }
  return true;
}

void set_owner(const std::byte* start, size_t bytes, void* owner) {
  for (size_t unit = unit_of(start); unit < unit_of(start + bytes); ++unit) {
    (*leaves[unit / kUnitsPerLeaf].load())[unit % kUnitsPerLeaf].store(owner);
  }
}

}  // namespace

std::byte* map_segment(size_t bytes, bool huge_pages, void* owner) {
  // mmap aligns only to small pages: take a unit more, and trim both ends.
  void* const mapped = mmap(nullptr, bytes + kSegmentUnit, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kSegmentUnit;
  std::byte* const start = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(start + bytes, kSegmentUnit - lead);

  if (!make_leaves(start, bytes)) {
    munmap(start, bytes);
    return nullptr;
  }
  if (huge_pages) madvise(start, bytes, MADV_HUGEPAGE);
  set_owner(start, bytes, owner);
  return start;
}

void unmap_segment(std::byte* start, size_t bytes) {
  set_owner(start, bytes, nullptr);  // first, as another allocator may get these addresses at once
  munmap(start, bytes);
}

void* segment_owner(const void* address) {
  const size_t unit = unit_of(address);
  if (unit / kUnitsPerLeaf >= kLeaves) return nullptr;
  const Leaf* const leaf = leaves[unit / kUnitsPerLeaf].load();
  return leaf == nullptr ? nullptr : (*leaf)[unit % kUnitsPerLeaf].load();
}

}  // namespace tutti
