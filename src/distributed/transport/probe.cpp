// The start of the direct links: each is connected, checked with random data, and timed.
#include <ATen/EmptyTensor.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <cstring>
#include <future>
#include <random>
#include <thread>

#include "devices/message.h"
#include "distributed/transport/direct_links.h"
#include "distributed/wire/validate.h"

namespace tutti {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);
constexpr int64_t kSmallWords = 8;
constexpr int64_t kLargeWords = int64_t{1} << 21;
/// A probe takes no more than this fraction of a device's memory.
constexpr int64_t kProbeFraction = 256;
constexpr size_t kTimedTrials = 3;
constexpr std::chrono::duration<double> kProbeSlice{0.02};

}  // namespace

/// One member's part, on a thread of its own.
class DirectLinks::Prober {
 public:
  Prober(DirectLinks& links, Member& own, std::barrier<>& machine) : links_(links), own_(own), machine_(machine) {}

  /// The first use of each pattern also sets its connections up, and so takes their memory.
  wire::Probe run() {
    links_.make_backends(own_);
    time(own_.all.devices, kSmallWords, true, 1);
    const std::vector<int>& rail = own_.rail.devices;
    if (rail.size() == 1) return {};
    time(rail, kSmallWords, true, 1);
    const int64_t words = std::clamp(links_.command_.memory / kProbeFraction / kWordBytes, kSmallWords, kLargeWords);
    const int64_t each = std::max(words / std::ssize(rail), kSmallWords);
    const double large = time(rail, each, false, kTimedTrials);
    const double small = time(rail, kSmallWords, false, kTimedTrials);
    const auto bytes = static_cast<double>(kWordBytes * each * (std::ssize(rail) - 1));
    return {.latency = small, .seconds_per_byte = std::max(large - small, large / 2) / bytes};
  }

 private:
  bool is_here(int device) const { return std::ranges::count(links_.members_, device, &Member::index) > 0; }

  /// Each member sends `words` to each on another machine: the same to all if it `gathers`.
  Routes::Leg leg_among(const std::vector<int>& members, int64_t words, bool gathers) const {
    Routes::Leg leg{.device = own_.index, .members = members, .gathers = gathers};
    const int64_t bytes = kWordBytes * words;
    for (int64_t to = 0; to < std::ssize(members); ++to) {
      for (int64_t from = 0; from < std::ssize(members); ++from) {
        if (is_here(members[to]) == is_here(members[from])) continue;
        if (members[to] == own_.index) leg.messages.push_back({members[from], false, from * bytes, bytes});
        if (members[from] == own_.index) leg.messages.push_back({members[to], true, gathers ? 0 : to * bytes, bytes});
      }
    }
    return leg;
  }

  void fill(int64_t* words, int64_t count, int from, int to) const {
    const uint64_t seed = links_.command_.seed + (count * wire::kMostDevices + from) * wire::kMostDevices + to;
    std::generate_n(words, count, std::mt19937_64(seed));
  }

  void wait(const Event& event) const {
    while (!event.wait(kProbeSlice.count())) TORCH_CHECK(!links_.is_aborted_, "it was given up");
  }

  /// The median of some trials, which all of this machine's devices begin together. So it shows what they share.
  double time(const std::vector<int>& members, int64_t words, bool gathers, size_t trials) {
    const Routes::Leg leg = leg_among(members, words, gathers);
    const int64_t parts = gathers ? 1 : std::ssize(members);
    const at::Tensor mine = at::detail::empty_cpu({parts * words}, at::kLong);
    for (int64_t part = 0; part < parts; ++part)
      fill(mine.mutable_data_ptr<int64_t>() + part * words, words, own_.index, gathers ? kHost : members[part]);
    const at::Tensor source = put(*own_.device, mine);
    const at::Tensor result = allocated(*own_.device, {std::ssize(members) * words}, {1}, at::kLong);
    wait(own_.device->record_event());
    std::vector<double> seconds;
    while (seconds.size() < trials) {
      if (trials > 1) machine_.arrive_and_wait();
      const auto start = std::chrono::steady_clock::now();
      wait(links_.carry(leg, source, result));
      seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }

    const Arrival came = download(*own_.device, result, own_.stream);
    wait(came.done);
    std::vector<int64_t> expected(words);
    for (const Routes::Message& message : leg.messages) {
      if (message.sends) continue;
      fill(expected.data(), words, message.peer, gathers ? kHost : own_.index);
      const auto* found = static_cast<const std::byte*>(came.tensor.const_data_ptr()) + message.offset;
      TORCH_CHECK(std::memcmp(found, expected.data(), message.bytes) == 0, "it delivers wrong data");
    }
    std::ranges::sort(seconds);
    return seconds[trials / 2];
  }

  DirectLinks& links_;
  Member& own_;
  std::barrier<>& machine_;
};

wire::Probe DirectLinks::connect(const std::function<void()>& check) {
  const auto machine = std::make_shared<std::barrier<>>(std::ssize(members_));
  std::vector<std::future<wire::Probe>> probes;
  for (Member& member : members_) {
    std::packaged_task<wire::Probe()> task([self = shared_from_this(), &member, machine] {
      const auto leave = c10::make_scope_exit([&] { machine->arrive_and_drop(); });
      const c10::InferenceMode plain;
      wire::Probe found;
      member.device->visit([&] { found = Prober(*self, member, *machine).run(); });
      return found;
    });
    probes.push_back(task.get_future());
    std::thread(std::move(task)).detach();
  }

  const auto start = std::chrono::steady_clock::now();
  wire::Probe worst;
  for (size_t next = 0; worst.fault.empty() && std::ranges::any_of(probes, &std::future<wire::Probe>::valid);
       next = (next + 1) % probes.size()) {
    if (!probes[next].valid()) continue;
    const std::string name = members_[next].device->name();
    check();
    if (const std::optional<std::string> failed = failed_device()) {
      worst.fault = *failed + ": its backend has reported an error";
    } else if (probes[next].wait_for(kProbeSlice) == std::future_status::ready) {
      try {
        worst.add(probes[next].get());
      } catch (const std::exception& error) {
        const std::string what = message_of(error);
        worst.fault = name + ": " + what.substr(0, what.find('\n'));
      }
    } else if (std::chrono::steady_clock::now() - start > std::chrono::duration<double>(command_.seconds)) {
      worst.fault = c10::str(name, ": it did not answer within ", command_.seconds, " s");
    }
  }
  worst.memory = own_->budgets_now();
  return worst;
}

}  // namespace tutti
