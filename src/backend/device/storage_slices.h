// Slices of a storage. PyTorch's own are bare addresses, which for tutti's storages lead nowhere.
#pragma once

#include <c10/core/Storage.h>

#include "tutti/export.h"

namespace tutti {

/// Bytes `begin` to `end` of a tutti storage. No tensor holds it: one that is set to it gets the storage behind it.
TUTTI_API c10::Storage slice_of(const c10::Storage& storage, int64_t begin, int64_t end);

struct StorageSlice {
  c10::Storage whole;
  int64_t offset = 0;
};

/// The storage itself and 0, unless it is a slice.
StorageSlice place_of_slice(const c10::Storage& storage);

}  // namespace tutti
