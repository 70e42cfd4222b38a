// How every run checks the direct links that it uses. A link that passed its check at the start may go bad later.
//
// Fresh random data crosses each link before any kernel, since a plan's own data may be all zeros. And the last bytes
// of each link's largest copy are compared at its two ends, since drivers take other paths for large copies.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "runtime/comm/communicator.h"
#include "runtime/comm/local_links.h"

namespace tutti {

/// Each call that names a device or a node is made by that device's worker. The verdicts go to the run's checks.
class LinkTrials {
 public:
  explicit LinkTrials(RunState& run);

  /// Offers the device's random data, and pulls its senders'. It waits for their workers, and does not throw.
  void begin(int device);

  /// On the current stream, after the tensor has been made or has come. `end` is where the sample's range ends in it.
  void note_sent(const std::vector<int>& samples, const at::Tensor& tensor);
  at::Tensor tail_received(int sample, const at::Tensor& tensor, int64_t end) const;
  /// `done` is after both.
  void compare_tails(int sample, const at::Tensor& received, const Event& done);

  /// The sample that this copy is over a direct link, or -1.
  int sample_of(int node, int from, int64_t source) const;

  std::optional<StuckCopy> stuck() const;

 private:
  struct Offer {
    at::Tensor on_host;
    at::Tensor on_device;
    Event ready;
    std::atomic<bool> is_made = false;
  };

  struct Trial {
    at::Tensor sent_tail;
    Event done;
    std::atomic<bool> has_done = false;
  };

  bool is_direct(int sample) const;
  int64_t bytes_for(int sample) const;
  void offer(int device);
  void pull(int device);
  void fail(int sample, const std::exception& error);

  RunState& run_;
  const LocalLinks& links_;
  /// For each device, and for each sample.
  std::vector<Offer> offers_;
  std::vector<Trial> trials_;
};

}  // namespace tutti
