// Copies between the accelerators of different machines that leave the hosts out, as NCCL makes them.
//
// Such a copy has no tag, and may hold up its whole device until the other end has begun it too. So each device queues
// them all on one stream, and all devices in one order, that of the plan's nodes.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "devices/hardware.h"
#include "distributed/transport/transport.h"
#include "distributed/wire/messages.h"

namespace tutti {

/// The accelerators that take part are its *members*. Each has two backends: one with all members, and one with those
/// on its *rail*, which have the same place in their machines.
class DirectLinks : public std::enable_shared_from_this<DirectLinks> {
 public:
  /// For each of a machine's own devices, whether it can be a member.
  static std::vector<bool> candidates(const Hardware& own, const DeviceTransports& transports);

  /// Every machine makes one from the same command.
  DirectLinks(std::shared_ptr<const Hardware> own, int rank, wire::Connect command, DeviceTransports transports);

  /// Every machine calls this at the same time. It makes the backends, and sends fresh random data through each. It
  /// returns by the command's deadline even if they hang, and calls `check` meanwhile, which may throw.
  wire::Probe connect(const std::function<void()>& check);

  /// Whether the leg goes this way.
  bool carries(const Routes::Leg& leg) const;

  /// Whether `carry` also copies the device's own source into its result.
  bool gathers(const Routes::Leg& leg) const;

  /// Only the worker of the leg's device calls these two. Each follows the kernels that it has queued so far. The
  /// tensors are dense, and must last until the event.
  Event carry(const Routes::Leg& leg, const at::Tensor& source, const at::Tensor& result) const;
  /// After both the event and all that the device has been given to carry.
  Event after(int device, const Event& event) const;

  /// Any thread may call these two. The first names a device on which a copy has failed, if any.
  std::optional<std::string> failed_device() const;
  /// Lets every stream that waits for another machine go on. It waits only briefly for that, since a driver may hang.
  void abort();

 private:
  struct Team {
    /// Of the pool, in order.
    std::vector<int> devices{};
    std::unique_ptr<DeviceTransport> transport{};
  };

  /// One of this machine's.
  struct Member {
    /// Its place in the pool.
    int index = 0;
    Device* device = nullptr;
    c10::Stream stream;
    Team all{};
    Team rail{};
  };

  /// In probe.cpp.
  class Prober;

  const Member& member_of(int device) const;
  /// Null unless the leg is a collective of one of the member's teams.
  static const Team* team_of(const Member& member, const Routes::Leg& leg);
  void make_backends(Member& member);
  std::vector<std::pair<const Device*, DeviceTransport*>> backends() const;

  std::shared_ptr<const Hardware> own_;
  wire::Connect command_;
  DeviceTransports transports_;
  std::vector<Member> members_;
  /// For the backends, while they are being made.
  mutable std::mutex mutex_;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace tutti
