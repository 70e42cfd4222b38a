// What a language binding tells the engine, beyond the public API.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tutti/export.h"

namespace tutti {

struct Section;

/// Says which ops make up an optimizer's step, so that it is applied whole or not at all. Without it the engine infers
/// that from the gradients' dataflow. It is for one thread.
class TUTTI_API OptimizerStep {
 public:
  OptimizerStep();

  /// False before the pool has started, and within another step. Nothing else may be called then.
  bool is_active() const { return section_ != nullptr; }

  /// The thread's ops between these two belong to the step.
  void enter() const;
  void leave() const;

  /// A step that is not complete is dropped.
  void end(bool is_complete) const;

  /// Some part of it has been. Neither holds while it is on its way, or if it changes nothing.
  bool is_applied() const;
  bool is_dropped() const;

 private:
  std::shared_ptr<Section> section_;
};

/// One of PyTorch's global flags is about to change: runs what was recorded under the old ones.
TUTTI_API void before_flags_change();

/// An optimizer has stepped: launches all that is pending.
TUTTI_API void optimizer_stepped();

/// The calling thread is about to be joined. From now on, any other thread may hear its errors.
TUTTI_API void thread_ends();

/// The program is ending: waits briefly for what was launched, and prints any error that was never read.
TUTTI_API void shut_down();

/// Starts the pool, but waits for none of its work.
TUTTI_API std::vector<std::string> device_names();

/// What the pool found when it started.
struct MachineFacts {
  struct Device {
    std::string name;
    /// A GPU's product name and PCI address.
    std::string model;
    int64_t memory_bytes = 0;
    double flops_per_second = 0;
  };

  struct Link {
    std::string from;
    std::string to;
    /// On a direct copy, such as `delivers zeros`. Empty where there is no such thing to try.
    std::string verdict;
    bool direct = false;
    double bytes_per_second = 0;
  };

  std::vector<Device> devices;
  /// None if the devices share one memory.
  std::vector<Link> links;
  std::string iommu;
};

/// Starts the pool.
TUTTI_API MachineFacts machine_facts();

/// Whether any graph has been launched in this process. It starts no pool.
TUTTI_API bool has_launched();

/// Whether the calling thread is running a backward pass.
TUTTI_API bool in_backward();

/// True in a forked child of a process whose pool had started.
TUTTI_API bool in_bad_fork();

}  // namespace tutti
