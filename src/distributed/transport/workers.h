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
  /// `dataset` is the identity that all must have, unless it is empty.
  std::shared_ptr<Hardware> open(const std::shared_ptr<Hardware>& own, const Config& config, const std::string& dataset,
                                 const std::function<void(std::string)>& doing);

  /// A worker carries out its commands in the order in which they were posted.
  std::vector<ProcessGroup::Pending> post(int rank, Body body);

  /// The same, but nobody waits until it has gone.
  void tell(int rank, Body body);

  /// The bytes of all the commands so far.
  int64_t bytes_posted() const { return bytes_posted_; }

  /// What the worker replies to `wire::AskTimes`.
  std::vector<float> times_of(int rank, const at::Tensor& plan);

  /// The first of `count` fresh handles.
  wire::Handle reserve(int64_t count) { return next_handle_.fetch_add(count); }

  /// An empty tensor that refers to what the workers from `first_rank` to `last_rank` keep under `handle`. When its
  /// last copy goes, their next commands tell them to let that go too.
  at::Tensor remote_handle(wire::Handle handle, int first_rank, int last_rank);
  static wire::Handle handle_of(const at::Tensor& remote);

  /// Makes a host tensor, which is dense in its type's order, one part of the remote one.
  void put(const at::Tensor& remote, int part, int rank, int device, const at::Tensor& tensor, const Type& type);

  /// Starts a copy of one part to the host.
  Arrival fetch(const at::Tensor& remote, int part, int rank, const Type& type);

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
    /// What it has been told. A send that is dropped before it has gone is lost.
    std::deque<std::vector<ProcessGroup::Pending>> told;
  };
  struct Kept;

  static void let_go(void* kept);
  static const Kept& kept_by(const at::Tensor& remote);
  int next_tag() { return tags::kTensors + static_cast<int>(next_tag_++ % tags::kTensors); }
  LinkSpeed measure(int from, int to);
  bool connect(const std::shared_ptr<Hardware>& own, const std::vector<bool>& able, Cluster& whole);

  std::shared_ptr<ProcessGroup> process_group_;
  std::deque<Peer> peers_;
  std::atomic<wire::Handle> next_handle_ = wire::kNoHandle + 1;
  std::atomic<int64_t> next_tag_ = 0;
  std::atomic<int64_t> bytes_posted_ = 0;
  std::atomic<bool> dismissed_ = false;
  /// For whoever waits for replies. A start that was given up may still be under way when the next begins.
  std::mutex asking_;
  std::mutex mutex_;
  std::vector<int64_t> peaks_;
};

/// Times the link to `peer`, who calls this too. Only the one that `leads` gets figures.
LinkSpeed measure_link(ProcessGroup& process_group, int peer, bool leads);

/// On the host, with its dimensions in the type's order.
at::Tensor empty_of(const Type& type, c10::Allocator* allocator);

}  // namespace tutti
