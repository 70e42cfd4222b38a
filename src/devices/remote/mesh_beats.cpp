// What passes through the store: greetings, heartbeats, and the cause of the end. A call to the store can hang when a
// link is cut, so one thread makes the calls and another judges the silence.
#include <c10/util/StringUtil.h>
#include <c10/util/thread_name.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>

#include "devices/remote/mesh.h"
#include "tutti/error.h"
#include "wire/codec.h"

namespace tutti {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Seconds kBeat{0.25};
/// A machine is given up after this share of the timeout, so that it is named before the stall that it causes.
constexpr double kSilentShare = 0.5;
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

std::shared_ptr<Mesh> Mesh::join(std::unique_ptr<Transport> transport, double timeout) {
  const std::shared_ptr<Mesh> mesh(new Mesh(std::move(transport), timeout));
  mesh->greet();
  // A backend that is destroyed at exit would wait for threads that may be stuck.
  static auto* const all = new std::vector<std::shared_ptr<Mesh>>;
  all->push_back(mesh);
  std::thread([&mesh = *mesh] { mesh.keep_beating(); }).detach();
  std::thread([&mesh = *mesh] { mesh.keep_judging(); }).detach();
  return mesh;
}

void Mesh::greet() {
  transport_->set(key_of("beat", rank()), wire::encode(wire::Beat{.timeout = timeout_}));
  transport_->set(key_of("hello", rank()), build_identity() + "\n" + host_name());
  const double patience = timeout_;
  const auto start = Clock::now();
  for (int peer = 0; peer < size(); ++peer) {
    std::optional<std::string> hello;
    while (!(hello = transport_->find(key_of("hello", peer)))) {
      if (Clock::now() - start > Seconds(patience))
        throw DeviceError(c10::str(label_of(peer), " has not joined the pool within ", patience, " s."));
      std::this_thread::sleep_for(kBeat / 25);
    }
    const size_t end = hello->find('\n');
    names_.push_back(label_of(peer) + " (" + hello->substr(end + 1) + ")");
    if (hello->substr(0, end) == build_identity()) continue;
    throw DeviceError(names_.back() + " has " + hello->substr(0, end) + ", but " + label_of(rank()) + " has " +
                      build_identity() + ". Install the same versions on every machine.");
  }
  beats_.resize(size());
}

std::vector<int> Mesh::watched() const {
  std::vector<int> ranks(rank() == 0 ? size() - 1 : 1);
  for (int i = 0; i < std::ssize(ranks) && rank() == 0; ++i) ranks[i] = i + 1;
  return ranks;
}

void Mesh::report(std::function<std::pair<int64_t, std::string>()> activity) {
  const std::scoped_lock lock(mutex_);
  std::swap(activity_, activity);
}

wire::Beat Mesh::beat_of(int rank) const {
  const std::scoped_lock lock(mutex_);
  return beats_[rank];
}

void Mesh::beat_once(int64_t count) {
  std::unique_lock lock(mutex_);
  const auto activity = activity_;
  const std::string proposed = proposed_;
  lock.unlock();
  if (const auto end = proposed.empty() ? transport_->find(kEndKey) : transport_->set_if_absent(kEndKey, proposed)) {
    lock.lock();
    return settle(*end);
  }
  wire::Beat beat{count, timeout_};
  if (activity) std::tie(beat.progress, beat.activity) = activity();
  transport_->set(key_of("beat", rank()), wire::encode(beat));

  const std::vector<int> peers = watched();
  std::vector<std::string> keys(peers.size());
  std::ranges::transform(peers, keys.begin(), [](int peer) { return key_of("beat", peer); });
  const std::vector<std::string> theirs = transport_->get(keys);
  lock.lock();
  for (size_t i = 0; i < peers.size(); ++i) beats_[peers[i]] = wire::decode<wire::Beat>(theirs[i]);
  if (rank() != 0) timeout_ = beats_.front().timeout;
}

void Mesh::keep_beating() {
  c10::setThreadName("tutti beats");
  std::unique_lock lock(mutex_);
  for (int64_t count = 1; !closed_ && !lost_; ++count) {
    lock.unlock();
    try {
      beat_once(count);
      lock.lock();
    } catch (const std::exception&) {
      lock.lock();
      // It is on rank 0's machine, in the process that runs the script or in its torchrun.
      settle(proposed_.empty() ? name(0) + " has ended, or its store cannot be reached." : proposed_);
    }
    changed_.wait_for(lock, kBeat, [&] { return closed_ || lost_ || !proposed_.empty(); });
  }
  beating_ = false;
  changed_.notify_all();
}

void Mesh::keep_judging() {
  c10::setThreadName("tutti judge");
  std::vector<int64_t> seen(size());
  // Counted in naps and not by the clock, so that a job that was suspended as a whole goes on.
  std::vector<double> silent(size());
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kBeat, [&] { return closed_ || lost_; })) {
    const double limit = std::max(kLeastSilence, kSilentShare * timeout_);
    for (const int peer : watched()) {
      silent[peer] =
          std::exchange(seen[peer], beats_[peer].count) == beats_[peer].count ? silent[peer] + kBeat.count() : 0;
      if (silent[peer] < limit) continue;
      lock.unlock();
      lose(c10::str(label_of(rank()), " has heard nothing from ", name(peer), " for ", limit,
                    " s: it has died or been stopped, or the link between them is cut."));
      return;
    }
  }
}

void Mesh::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kBeat, [&] { return !beating_; });
  if (!lost_ || rank() != 0) return;
  // The store may end with this process, and the others should first read the cause there.
  const auto read_by = lost_at_ + 2 * kBeat;
  lock.unlock();
  std::this_thread::sleep_until(read_by);
}

}  // namespace tutti
