#include "distributed/transport/process_group.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

#include "devices/message.h"
#include "distributed/transport/direct_links.h"
#include "distributed/wire/codec.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// A message's length and its first bytes come in one send of at most this size, and any rest in a second.
constexpr int64_t kHeadBytes = 65536;
constexpr int64_t kLengthBytes = sizeof(uint64_t);
/// How long a machine waits to hear whether another has found the cause first.
constexpr std::chrono::milliseconds kAgreeing{500};

at::Tensor flat(const at::Tensor& dense) {
  return dense.is_contiguous() ? dense : dense.as_strided({dense.numel()}, {1});
}

at::Tensor room_for(int64_t bytes) { return at::detail::empty_cpu({bytes}, at::kByte); }

std::string first_sentence_of(const std::exception& error) {
  std::string what = message_of(error);
  // Gloo begins with its own file and line.
  if (what.starts_with('[')) what.erase(0, what.find("] ") + 2);
  return what.substr(0, std::min(what.find(". "), what.find('\n')));
}

}  // namespace

std::string label_of(int rank) { return "node" + std::to_string(rank); }

void ProcessGroup::check() const {
  if (!lost_) return;
  const std::scoped_lock lock(mutex_);
  throw DeviceError(loss_);
}

std::shared_ptr<const DirectLinks> ProcessGroup::direct_links() const {
  const std::scoped_lock lock(mutex_);
  return uses_direct_links_ ? direct_links_.back() : nullptr;
}

void ProcessGroup::abort_links() {
  std::unique_lock lock(mutex_);
  uses_direct_links_ = false;
  if (direct_links_.empty()) return;
  const std::shared_ptr<DirectLinks> last = direct_links_.back();
  lock.unlock();
  last->abort();
}

wire::Probe ProcessGroup::try_links(const std::shared_ptr<const Hardware>& own, const wire::Connect& command) {
  abort_links();
  const auto links = std::make_shared<DirectLinks>(own, rank(), command, device_transports);
  {
    const std::scoped_lock lock(mutex_);
    direct_links_.push_back(links);
  }
  return links->connect([this] { check(); });
}

void ProcessGroup::use_links(bool are_sound) {
  if (!are_sound) return abort_links();
  const std::scoped_lock lock(mutex_);
  uses_direct_links_ = !direct_links_.empty();
}

void ProcessGroup::settle(const std::string& cause) {
  if (lost_) return;
  loss_ = cause + " What the pool held is lost. Start the job again, from a checkpoint.";
  lost_at_ = Clock::now();
  lost_ = true;
  for (Transport::Work* work : waiting_) work->abort();
  if (!direct_links_.empty()) std::thread([links = direct_links_.back()] { links->abort(); }).detach();
  changed_.notify_all();
}

std::string ProcessGroup::lose(const std::string& cause) {
  std::unique_lock lock(mutex_);
  if (proposed_.empty()) proposed_ = cause;
  changed_.notify_all();
  changed_.wait_for(lock, kAgreeing, [&] { return lost_ || !sends_heartbeats_; });
  settle(proposed_);
  return loss_;
}

std::string ProcessGroup::lose(const std::exception& error) {
  const std::string what = message_of(error);
  return lose(name(rank()) + " cannot go on: " + what + (what.ends_with('.') ? "" : "."));
}

void ProcessGroup::lose_peer(int peer, const std::exception& error) {
  throw DeviceError(lose(name(peer) + " has ended, or its connection has broken: " + first_sentence_of(error) + "."));
}

ProcessGroup::Pending ProcessGroup::send(const at::Tensor& tensor, int peer, int tag) {
  check();
  try {
    return {tensor.numel() == 0 ? nullptr : transport_->send(flat(tensor), peer, tag), peer};
  } catch (const std::exception& error) {
    lose_peer(peer, error);
  }
}

ProcessGroup::Pending ProcessGroup::receive(const at::Tensor& tensor, int peer, int tag) {
  check();
  try {
    return {tensor.numel() == 0 ? nullptr : transport_->receive(flat(tensor), peer, tag), peer};
  } catch (const std::exception& error) {
    lose_peer(peer, error);
  }
}

void ProcessGroup::wait(Pending pending) {
  if (!pending.work) return check();
  {
    const std::scoped_lock lock(mutex_);
    if (lost_) throw DeviceError(loss_);
    waiting_.insert(pending.work.get());
  }
  const auto leave = [&] {
    const std::scoped_lock lock(mutex_);
    waiting_.erase(pending.work.get());
  };
  try {
    pending.work->wait();
  } catch (const std::exception& error) {
    leave();
    lose_peer(pending.peer, error);
  }
  leave();
}

void ProcessGroup::wait(std::vector<Pending> pending) {
  for (Pending& each : pending) wait(std::move(each));
}

std::vector<ProcessGroup::Pending> ProcessGroup::post(const std::string& message, int peer, int tag) {
  const uint64_t length = message.size();
  const int64_t first = std::min<int64_t>(std::ssize(message), kHeadBytes - kLengthBytes);
  const at::Tensor head = room_for(kLengthBytes + first);
  std::memcpy(head.mutable_data_ptr(), &length, kLengthBytes);
  message.copy(static_cast<char*>(head.mutable_data_ptr()) + kLengthBytes, first);
  std::vector<Pending> pending;
  pending.push_back(send(head, peer, tag));
  if (first == std::ssize(message)) return pending;
  const at::Tensor rest = room_for(std::ssize(message) - first);
  message.copy(static_cast<char*>(rest.mutable_data_ptr()), rest.numel(), first);
  pending.push_back(send(rest, peer, tag));
  return pending;
}

std::string ProcessGroup::take(int peer, int tag) {
  const at::Tensor head = room_for(kHeadBytes);
  wait(receive(head, peer, tag));
  uint64_t length = 0;
  std::memcpy(&length, head.const_data_ptr(), kLengthBytes);
  if (length > wire::kMostBytes) throw DeviceError(lose(name(peer) + " has sent a message that is too long."));
  std::string message(static_cast<const char*>(head.const_data_ptr()) + kLengthBytes,
                      std::min<size_t>(length, kHeadBytes - kLengthBytes));
  if (message.size() == length) return message;
  const at::Tensor rest = room_for(static_cast<int64_t>(length - message.size()));
  wait(receive(rest, peer, tag));
  return message.append(static_cast<const char*>(rest.const_data_ptr()), rest.numel());
}

}  // namespace tutti
