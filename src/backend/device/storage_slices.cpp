#include "backend/device/storage_slices.h"

#include "backend/trace/value.h"

namespace tutti {
namespace {

void delete_slice(void* slice) { delete static_cast<StorageSlice*>(slice); }

}  // namespace

c10::Storage slice_of(const c10::Storage& storage, int64_t begin, int64_t end) {
  auto* const slice = new StorageSlice(place_of_slice(storage));
  slice->offset += begin;
  c10::DataPtr address(static_cast<char*>(storage.mutable_data()) + begin, slice, delete_slice, storage.device());
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(end - begin), std::move(address), storage_allocator()};
}

StorageSlice place_of_slice(const c10::Storage& storage) {
  const auto* slice = storage ? storage.data_ptr().cast_context<StorageSlice>(delete_slice) : nullptr;
  return slice != nullptr ? *slice : StorageSlice{storage};
}

}  // namespace tutti
