// The other machines as rank 0 commands them, and the tensors that they keep for it.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "devices/hardware.h"
#include "distributed/transport/process_group.h"

namespace tutti {

/// Any thread may call anything. What sends or waits throws `DeviceError` once the process group is lost.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  using Body = decltype(wire::Command::body);

  explicit Workers(std::shared_ptr<ProcessGroup> process_group)
      : process_group_(std::move(process_group)), peers_(process_group_->size()) {}

  ProcessGroup& process_group() const { return *process_group_; }

  /// A pool of this machine's `own` devices and all the workers', with the links between machines measured.
  std::shared_ptr<Hardware> open(const std::shared_ptr<Hardware>& own, const std::function<void(std::string)>& doing);

  /// A worker carries out its commands in the order in which they were posted.
  std::vector<ProcessGroup::Pending> post(int rank, Body body);

  /// The first of `count` fresh handles.
  wire::Handle reserve(int64_t count) { return next_handle_.fetch_add(count); }

  /// An empty tensor that refers to what a worker keeps under `handle`. When its last copy goes, the next command
  /// tells the worker to let that go too.
  at::Tensor remote_handle(int rank, wire::Handle handle);
  static wire::Handle handle_of(const at::Tensor& remote);

  /// Copies a host tensor that is dense in its type's order to a worker's device, and returns its remote handle.
  at::Tensor put(int rank, int device, const at::Tensor& tensor, const Type& type);

  /// Starts a copy to the host of the tensor that this remote handle refers to.
  Arrival fetch(const at::Tensor& remote, const Type& type);

  /// As last reported.
  int64_t peak_bytes(int device);
  void note_peak(int device, int64_t bytes);
  void reset_peak(int rank, int device);

  /// Tells the workers that the program has ended, and waits briefly for them to hear it. Later calls do nothing.
  void dismiss(int status);

 private:
  struct Peer {
    std::mutex posting;
    std::mutex mutex;
    std::vector<wire::Handle> freed;
    bool resets_peaks = false;
  };
  struct Kept;

  static void let_go(void* kept);
  static const Kept& kept_by(const at::Tensor& remote);
  int next_tag() { return tags::kTensors + static_cast<int>(next_tag_++ % tags::kTensors); }
  LinkSpeed measure(int from, int to);
  void connect(const std::shared_ptr<Hardware>& own, const std::vector<bool>& able, Cluster& whole);

  std::shared_ptr<ProcessGroup> process_group_;
  std::deque<Peer> peers_;
  std::atomic<wire::Handle> next_handle_ = wire::kNoHandle + 1;
  std::atomic<int64_t> next_tag_ = 0;
  std::atomic<bool> dismissed_ = false;
  /// A start that was given up may still be under way when the next begins.
  std::mutex opening_;
  std::mutex mutex_;
  std::vector<int64_t> peaks_;
};

/// Times the link to `peer`, who calls this too. Only the one that `leads` gets figures.
LinkSpeed measure_link(ProcessGroup& process_group, int peer, bool leads);

/// On the host, with its dimensions in the type's order.
at::Tensor empty_of(const Type& type, c10::Allocator* allocator);

}  // namespace tutti
