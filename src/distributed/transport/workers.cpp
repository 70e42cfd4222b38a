#include "distributed/transport/workers.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <future>
#include <thread>
#include <utility>

#include "distributed/wire/codec.h"
#include "tutti/error.h"

namespace tutti {
namespace {

constexpr double kFarewellSeconds = 2;

/// A Gloo wait can be neither polled nor interrupted, so a thread of its own does it.
Event in_background(std::packaged_task<void()> task) {
  const std::shared_future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  return Event::of([done](double seconds) {
    if (done.wait_for(std::chrono::duration<double>(seconds)) != std::future_status::ready) return false;
    done.get();
    return true;
  });
}

}  // namespace

struct Workers::Kept {
  std::shared_ptr<Workers> workers;
  wire::Handle handle;
  int first_rank;
  int last_rank;
};

at::Tensor empty_of(const Type& type, c10::Allocator* allocator) {
  return at::detail::empty_strided_generic(type.shape, dense_strides(type.shape, type.order), allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CPU),
                                           static_cast<at::ScalarType>(type.dtype));
}

std::vector<ProcessGroup::Pending> Workers::post(int rank, Body body) {
  if (dismissed_ && !std::holds_alternative<wire::Stop>(body))
    throw DeviceError("the other machines have been dismissed.");
  Peer& peer = peers_[rank];
  wire::Command command{std::move(body)};
  const std::scoped_lock in_order(peer.posting);
  {
    const std::scoped_lock lock(peer.mutex);
    command.freed = std::exchange(peer.freed, {});
    command.resets_peaks = std::exchange(peer.resets_peaks, false);
  }
  const std::string bytes = wire::encode(command);
  bytes_posted_ += std::ssize(bytes);
  return process_group_->post(bytes, rank, tags::kCommand);
}

void Workers::tell(int rank, Body body) {
  constexpr size_t kMostUnderWay = 16;
  std::vector<ProcessGroup::Pending> pending = post(rank, std::move(body));
  Peer& peer = peers_[rank];
  std::unique_lock lock(peer.mutex);
  peer.told.push_back(std::move(pending));
  if (peer.told.size() <= kMostUnderWay) return;
  std::vector<ProcessGroup::Pending> oldest = std::move(peer.told.front());
  peer.told.pop_front();
  lock.unlock();
  process_group_->wait(std::move(oldest));
}

std::vector<float> Workers::times_of(int rank, const at::Tensor& plan) {
  const std::scoped_lock lock(asking_);
  process_group_->wait(post(rank, wire::AskTimes{handle_of(plan)}));
  return wire::decode<std::vector<float>>(process_group_->take(rank, tags::kReply));
}

void Workers::let_go(void* kept) {
  const std::unique_ptr<Kept> owned(static_cast<Kept*>(kept));
  for (int rank = std::max(owned->first_rank, 1); rank <= owned->last_rank; ++rank) {
    Peer& peer = owned->workers->peers_[rank];
    const std::scoped_lock lock(peer.mutex);
    peer.freed.push_back(owned->handle);
  }
}

at::Tensor Workers::remote_handle(wire::Handle handle, int first_rank, int last_rank) {
  c10::DataPtr data(nullptr, new Kept{shared_from_this(), handle, first_rank, last_rank}, let_go, c10::kCPU);
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(c10::Storage::use_byte_size_t(), 0, std::move(data)),
                                                  c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                  c10::scalarTypeToTypeMeta(at::kByte));
}

const Workers::Kept& Workers::kept_by(const at::Tensor& remote) {
  const Kept* kept = remote.storage().data_ptr().cast_context<Kept>(let_go);
  TORCH_INTERNAL_ASSERT(kept != nullptr, "a tensor of another machine is on this one");
  return *kept;
}

wire::Handle Workers::handle_of(const at::Tensor& remote) { return kept_by(remote).handle; }

void Workers::put(const at::Tensor& remote, int part, int rank, int device, const at::Tensor& tensor,
                  const Type& type) {
  const wire::Put put{handle_of(remote), part, device, type, next_tag()};
  std::vector<ProcessGroup::Pending> pending = post(rank, put);
  pending.push_back(process_group_->send(tensor, rank, put.tag));
  process_group_->wait(std::move(pending));
}

Arrival Workers::fetch(const at::Tensor& remote, int part, int rank, const Type& type) {
  const wire::Fetch fetch{handle_of(remote), part, type, next_tag()};
  at::Tensor tensor = empty_of(type, c10::GetCPUAllocator());
  ProcessGroup::Pending arriving = process_group_->receive(tensor, rank, fetch.tag);
  std::vector<ProcessGroup::Pending> pending = post(rank, fetch);
  pending.push_back(std::move(arriving));
  std::packaged_task<void()> task([process_group = process_group_, pending = std::move(pending)]() mutable {
    process_group->wait(std::move(pending));
  });
  return {.tensor = std::move(tensor), .done = in_background(std::move(task))};
}

int64_t Workers::peak_bytes(int device) {
  const std::scoped_lock lock(mutex_);
  return device < std::ssize(peaks_) ? peaks_[device] : 0;
}

void Workers::note_peak(int device, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (device >= std::ssize(peaks_)) peaks_.resize(device + 1);
  peaks_[device] = bytes;
}

void Workers::reset_peak(int rank, int device) {
  note_peak(device, 0);
  const std::scoped_lock lock(peers_[rank].mutex);
  peers_[rank].resets_peaks = true;
}

void Workers::dismiss(int status) {
  if (dismissed_.exchange(true)) return;
  std::packaged_task<void()> task([self = shared_from_this(), status] {
    std::vector<std::vector<ProcessGroup::Pending>> pending;
    for (int rank = 1; rank < self->process_group_->size(); ++rank)
      pending.push_back(self->post(rank, wire::Stop{status}));
    for (int rank = 1; rank < self->process_group_->size(); ++rank) self->process_group_->take(rank, tags::kReply);
  });
  try {
    in_background(std::move(task)).wait(kFarewellSeconds);
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the workers of a lost group end by themselves
  }
  process_group_->close();
}

}  // namespace tutti
