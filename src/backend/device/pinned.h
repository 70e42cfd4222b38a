// Pinned host memory. It is CUDA's where there is a GPU. Elsewhere it is ordinary memory, which CPU devices read as
// fast as any, remembered so that `is_pinned` can answer. Neither call starts the pool, and any thread may make them.
#pragma once

#include <c10/core/Allocator.h>

namespace tutti {

c10::Allocator* pinned_allocator();

/// Whether the address lies in a live block of `pinned_allocator`.
bool is_pinned(const void* address);

}  // namespace tutti
