// What passes through the store: greetings, heartbeats, and the cause of the end. A call to the store can hang when a
// link is down, so one thread makes the calls and another judges the silence.
#include <c10/util/StringUtil.h>
#include <c10/util/thread_name.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "distributed/transport/direct_links.h"
#include "distributed/transport/process_group.h"
#include "distributed/wire/codec.h"
#include "tutti/error.h"

namespace tutti {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Seconds kHeartbeatInterval{0.25};
/// A machine is given up after this fraction of the timeout, so that it is named before the stall that it causes.
constexpr double kSilentFraction = 0.5;
constexpr double kLeastSilence = 2;

constexpr const char* kEndKey = "tutti/end";
std::string key_of(const char* kind, int rank) { return c10::str("tutti/", kind, "/", rank); }

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

std::string build_identity() {
  return c10::str("tutti " TUTTI_VERSION " (format ", wire::kFormat, ") with PyTorch " TORCH_VERSION);
}

std::shared_ptr<ProcessGroup> ProcessGroup::join(std::unique_ptr<Transport> transport, double timeout) {
  const std::shared_ptr<ProcessGroup> process_group(new ProcessGroup(std::move(transport), timeout));
  process_group->greet();
  // A backend that is destroyed at exit would wait for threads that may be stuck.
  static auto* const all = new std::vector<std::shared_ptr<ProcessGroup>>;
  all->push_back(process_group);
  std::thread([&process_group = *process_group] { process_group.keep_beating(); }).detach();
  std::thread([&process_group = *process_group] { process_group.keep_judging(); }).detach();
  return process_group;
}

void ProcessGroup::greet() {
  transport_->set(key_of("beat", rank()), wire::encode(wire::Heartbeat{.timeout = timeout_}));
  transport_->set(key_of("hello", rank()), build_identity() + "\n" + host_name());
  const double wait_policy = timeout_;
  const auto start = Clock::now();
  for (int peer = 0; peer < size(); ++peer) {
    std::optional<std::string> hello;
    while (!(hello = transport_->find(key_of("hello", peer)))) {
      if (Clock::now() - start > Seconds(wait_policy))
        throw DeviceError(c10::str(label_of(peer), " has not joined the pool within ", wait_policy, " s."));
      std::this_thread::sleep_for(kHeartbeatInterval / 25);
    }
    const size_t end = hello->find('\n');
    names_.push_back(label_of(peer) + " (" + hello->substr(end + 1) + ")");
    if (hello->substr(0, end) == build_identity()) continue;
    throw DeviceError(names_.back() + " has " + hello->substr(0, end) + ", but " + label_of(rank()) + " has " +
                      build_identity() + ". Install the same versions on every machine.");
  }
  heartbeats_.resize(size());
}

std::vector<int> ProcessGroup::watched() const {
  std::vector<int> ranks(rank() == 0 ? size() - 1 : 1);
  for (int i = 0; i < std::ssize(ranks) && rank() == 0; ++i) ranks[i] = i + 1;
  return ranks;
}

void ProcessGroup::report(std::function<std::pair<int64_t, std::string>()> activity) {
  const std::scoped_lock lock(mutex_);
  std::swap(activity_, activity);
}

wire::Heartbeat ProcessGroup::heartbeat_of(int rank) const {
  const std::scoped_lock lock(mutex_);
  return heartbeats_[rank];
}

void ProcessGroup::exchange_heartbeats(int64_t count) {
  std::unique_lock lock(mutex_);
  const auto activity = activity_;
  const std::string proposed = proposed_;
  lock.unlock();
  if (const auto end = proposed.empty() ? transport_->find(kEndKey) : transport_->set_if_absent(kEndKey, proposed)) {
    lock.lock();
    return settle(*end);
  }
  wire::Heartbeat heartbeat{count, timeout_};
  if (activity) std::tie(heartbeat.progress, heartbeat.activity) = activity();
  transport_->set(key_of("beat", rank()), wire::encode(heartbeat));

  const std::vector<int> peers = watched();
  std::vector<std::string> keys(peers.size());
  std::ranges::transform(peers, keys.begin(), [](int peer) { return key_of("beat", peer); });
  const std::vector<std::string> theirs = transport_->get(keys);
  lock.lock();
  for (size_t i = 0; i < peers.size(); ++i) heartbeats_[peers[i]] = wire::decode<wire::Heartbeat>(theirs[i]);
  if (rank() != 0) timeout_ = heartbeats_.front().timeout;
}

void ProcessGroup::keep_beating() {
  c10::setThreadName("tutti beats");
  std::unique_lock lock(mutex_);
  for (int64_t count = 1; !closed_ && !lost_; ++count) {
    lock.unlock();
    try {
      exchange_heartbeats(count);
      lock.lock();
    } catch (const std::exception&) {
      lock.lock();
      // It is on rank 0's machine, in the process that runs the script or in its torchrun.
      settle(proposed_.empty() ? name(0) + " has ended, or its store cannot be reached." : proposed_);
    }
    changed_.wait_for(lock, kHeartbeatInterval, [&] { return closed_ || lost_ || !proposed_.empty(); });
  }
  sends_heartbeats_ = false;
  changed_.notify_all();
}

void ProcessGroup::keep_judging() {
  c10::setThreadName("tutti judge");
  std::vector<int64_t> seen(size());
  // Counted in naps and not by the clock, so that a job that was suspended as a whole goes on.
  std::vector<double> silent(size());
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kHeartbeatInterval, [&] { return closed_ || lost_; })) {
    lock.unlock();
    const std::shared_ptr<const DirectLinks> links = direct_links();
    if (const auto device = links ? links->failed_device() : std::nullopt) {
      lose("NCCL has reported an error on " + *device + " of " + name(rank()) +
           ": a link between machines has failed. NCCL_DEBUG=INFO may say why, and TUTTI_LINKS=host avoids NCCL.");
      return;
    }
    lock.lock();
    const double limit = std::max(kLeastSilence, kSilentFraction * timeout_);
    for (const int peer : watched()) {
      silent[peer] = std::exchange(seen[peer], heartbeats_[peer].count) == heartbeats_[peer].count
                         ? silent[peer] + kHeartbeatInterval.count()
                         : 0;
      if (silent[peer] < limit) continue;
      lock.unlock();
      lose(c10::str(label_of(rank()), " has heard nothing from ", name(peer), " for ", limit,
                    " s: it has died or been stopped, or the link between them is cut."));
      return;
    }
  }
}

void ProcessGroup::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kHeartbeatInterval, [&] { return !sends_heartbeats_; });
  if (!lost_ || rank() != 0) return;
  // The store may end with this process, and the others should first read the cause there.
  const auto read_by = lost_at_ + 2 * kHeartbeatInterval;
  lock.unlock();
  std::this_thread::sleep_until(read_by);
}

}  // namespace tutti
