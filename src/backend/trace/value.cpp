#include "backend/trace/value.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>

#include <atomic>
#include <utility>

#include "tutti/error.h"

namespace tutti {
namespace {

std::atomic<bool> forked = false;

/// What the live storages would take on one device. The pool's real memory is in its stats.
std::atomic<int64_t> live_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;

struct CountedHandle : StorageHandle {
  explicit CountedHandle(size_t size) : bytes(static_cast<int64_t>(size)) {
    const int64_t live = live_bytes += bytes;
    if (live > peak_bytes) peak_bytes = live;
  }
  ~CountedHandle() { live_bytes -= bytes; }

  int64_t bytes;
};

/// Takes no lock of the context's, since any thread may drop a tensor at any time.
void delete_handle(void* handle) {
  if (!forked) delete static_cast<CountedHandle*>(static_cast<StorageHandle*>(handle));
}

/// Libraries compare address ranges to find tied weights, so each storage gets its own. They lie where no process can
/// map memory: code that reads through one faults, and never sees wrong data.
void* unique_address(size_t bytes) {
  constexpr uint64_t kBase = uint64_t{1} << 62;
  constexpr uint64_t kAlignment = 512;
  static std::atomic<uint64_t> used = 0;
  const uint64_t offset = used.fetch_add((bytes / kAlignment + 1) * kAlignment) % (kBase / 2);
  return reinterpret_cast<void*>(kBase + offset);  // NOLINT(performance-no-int-to-ptr)
}

class StorageAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    StorageHandle* handle = new CountedHandle(bytes);
    return {bytes == 0 ? nullptr : unique_address(bytes), handle, delete_handle, {c10::kPrivateUse1, 0}};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    throw Error("a tutti tensor has no memory to copy directly. Use clone().");
  }

  // These serve `torch.accelerator`'s memory calls.
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override { peak_bytes = live_bytes.load(); }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes.front().current = live_bytes;
    stats.allocated_bytes.front().peak = peak_bytes;
    stats.reserved_bytes = stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }
};

}  // namespace

uint64_t Value::next_serial() {
  static std::atomic<uint64_t> last = 0;
  return last.fetch_add(1, std::memory_order_relaxed) + 1;
}

ValueRef value_of(std::shared_ptr<DistributedBuffer> buffer) {
  auto type = std::make_shared<const Type>(buffer->type());
  return std::make_shared<Value>(Value{.type = std::move(type), .buffer = std::move(buffer)});
}

StorageHandle& storage_handle_of(const c10::Storage& storage) {
  StorageHandle* handle = storage ? storage.data_ptr().cast_context<StorageHandle>(delete_handle) : nullptr;
  if (handle == nullptr) {
    throw Error("this tensor's memory is not tutti's, as with from_blob or DLPack. Make it on the CPU and move it.");
  }
  return *handle;
}

c10::Allocator* storage_allocator() {
  static auto* const allocator = new StorageAllocator;
  return allocator;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr moved = storage_allocator()->allocate(bytes);
  if (bytes > 0) *static_cast<StorageHandle*>(moved.get_context()) = std::move(storage_handle_of(storage));
  storage.set_data_ptr_noswap(std::move(moved));
  storage.set_nbytes(bytes);
}

bool in_forked_child() { return forked; }

void watch_for_forks() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

}  // namespace tutti
