// The connections between the machines of a pool, and the heartbeats that say when one has gone.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "distributed/transport/transport.h"
#include "distributed/wire/messages.h"

namespace tutti {

class DirectLinks;
class Hardware;

namespace tags {
constexpr int kCommand = 0;
constexpr int kReply = 1;
constexpr int kRunReply = 2;
constexpr int kProbe = 3;
/// Each of these is a base, to which is added a vote's index, a message's tag, or a count of the tensors moved
/// outside plans.
constexpr int kVotes = 4;
constexpr int kMessages = 16;
constexpr int kTensors = 1 << 30;
}  // namespace tags

/// The connections between all machines. Losing one machine ends the group for good: every wait ends, and every call
/// throws the same `DeviceError`.
///
/// Any thread may call anything. heartbeats.cpp has the greeting and the heartbeats.
class ProcessGroup : public std::enable_shared_from_this<ProcessGroup> {
 public:
  /// A send or a receive that is under way, or nothing.
  struct Pending {
    std::unique_ptr<Transport::Work> work{};
    int peer = 0;
  };

  /// Every machine calls this. Throws `DeviceError` if their versions differ, or one has not come within `timeout`.
  /// The group then lasts as long as the process.
  static std::shared_ptr<ProcessGroup> join(std::unique_ptr<Transport> transport, double timeout);

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }

  /// `node1 (its host name)`
  const std::string& name(int rank) const { return names_[rank]; }

  /// The tensors are dense and on the host, and cross as the bytes that they are. An empty one needs no message.
  Pending send(const at::Tensor& tensor, int peer, int tag);
  Pending receive(const at::Tensor& tensor, int peer, int tag);
  void wait(Pending pending);

  /// For encoded messages. One thread at a time for each peer and tag.
  std::vector<Pending> post(const std::string& message, int peer, int tag);
  void wait(std::vector<Pending> pending);
  std::string take(int peer, int tag);

  /// Ends the group, on every machine, and returns the first cause that any of them has given.
  std::string lose(const std::string& cause);
  /// For what goes wrong on this machine and leaves it unable to take part.
  std::string lose(const std::exception& error);
  /// Throws if it has been lost.
  void check() const;

  /// The present pool's, or null. An error of theirs ends the group.
  std::shared_ptr<const DirectLinks> direct_links() const;
  /// Connects and checks new ones, which `use_links` then makes the pool's or gives up. It aborts the old ones.
  wire::Probe try_links(const std::shared_ptr<const Hardware>& own, const wire::Connect& command);
  void use_links(bool are_sound);

  double timeout() const { return timeout_; }

  /// Set before the first pool starts.
  DeviceTransports device_transports;

  /// Stops the heartbeats.
  void close();

  /// Rank 0's timeout holds for all.
  void set_timeout(double seconds) { timeout_ = seconds; }

  /// What this machine's heartbeats tell of its work.
  void report(std::function<std::pair<int64_t, std::string>()> activity);
  /// On rank 0: the last heartbeat of a worker.
  wire::Heartbeat heartbeat_of(int rank) const;

 private:
  using Clock = std::chrono::steady_clock;

  ProcessGroup(std::unique_ptr<Transport> transport, double timeout)
      : transport_(std::move(transport)), timeout_(timeout) {}

  [[noreturn]] void lose_peer(int peer, const std::exception& error);
  void greet();
  void abort_links();
  std::vector<int> watched() const;
  void exchange_heartbeats(int64_t count);
  void keep_beating();
  void keep_judging();
  /// Needs the lock.
  void settle(const std::string& cause);

  std::unique_ptr<Transport> transport_;
  std::atomic<double> timeout_;
  std::vector<std::string> names_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::set<Transport::Work*> waiting_;
  std::function<std::pair<int64_t, std::string>()> activity_;
  std::vector<wire::Heartbeat> heartbeats_;
  /// Those of earlier pools are kept too, since a backend's end waits for its peers.
  std::vector<std::shared_ptr<DirectLinks>> direct_links_;
  bool uses_direct_links_ = false;
  /// The cause that this machine would give, and the one that holds.
  std::string proposed_;
  std::string loss_;
  std::atomic<bool> lost_ = false;
  Clock::time_point lost_at_;
  bool closed_ = false;
  bool sends_heartbeats_ = true;
};

/// `node1`
std::string label_of(int rank);

/// tutti's version, PyTorch's, and the format of messages. Machines that differ in it cannot work together.
std::string build_identity();

}  // namespace tutti
