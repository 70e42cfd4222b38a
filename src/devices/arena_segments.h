// Ranges of address space taken from the OS, and the way back from an address to the range that holds it.
// Any thread may call these, at any time up to the end of the process. None takes a lock.
#pragma once

#include <cstddef>

namespace tutti {

/// Segments start and end on multiples of this, the size of a huge page.
inline constexpr size_t kSegmentUnit = size_t{2} << 20;

/// Maps `bytes`, a multiple of `kSegmentUnit`, in the name of `owner`. Null if the OS refuses.
std::byte* map_segment(size_t bytes, bool huge_pages, void* owner);

void unmap_segment(std::byte* start, size_t bytes);

/// The owner of the segment that holds `address`, or null. `address` may come from any allocator.
void* segment_owner(const void* address);

}  // namespace tutti
