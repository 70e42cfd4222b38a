// Copies between the accelerators of different machines that leave the hosts out, as NCCL makes them.
//
// Such a copy has no tag, and may hold up its whole device until the other end has begun it too. So both ends queue
// their copies in one order, that of the plan's nodes.
#pragma once

#include <memory>
#include <vector>

#include "devices/hardware.h"
#include "distributed/transport/transport.h"
#include "distributed/wire/messages.h"

namespace tutti {

/// The accelerators that take part are its *members*, numbered in the pool's order. Each has a backend of its own.
class DirectLinks {
 public:
  /// For each of a machine's own devices, whether it can be a member.
  static std::vector<bool> candidates(const Hardware& own, const DeviceTransports& transports);

  /// Every machine makes one from the same command.
  DirectLinks(std::shared_ptr<const Hardware> own, int rank, const wire::Connect& command,
              const DeviceTransports& transports);

  /// Every machine calls this at the same time. Fresh random data crosses each link, both ways, small and large.
  wire::Probe probe() const;

  /// The rest name devices of the pool.
  bool joins(int from, int to) const;

  /// Only the worker of this machine's end calls these. Each follows the kernels that it has queued so far.
  Event send(int from, int to, const at::Tensor& dense) const;
  Arrival receive(int from, int to, const Type& type) const;

  /// Lets every stream that waits for another machine go on. Any thread may call it.
  void abort() const;

 private:
  struct Member {
    /// Its place in the pool, and its machine.
    int index = 0;
    int rank = 0;
    /// The rest is only for this machine's. It has a stream for each other member.
    Device* device = nullptr;
    std::unique_ptr<DeviceTransport> transport{};
    std::vector<std::optional<c10::Stream>> streams{};
  };

  int member_of(int device) const;
  Event queue(int own, int other, const at::Tensor& dense, bool sends) const;
  std::optional<double> exchange(const Member& own, const Member& other, int64_t words) const;

  std::shared_ptr<const Hardware> own_;
  uint64_t seed_;
  int64_t large_words_;
  std::vector<Member> members_;
};

}  // namespace tutti
