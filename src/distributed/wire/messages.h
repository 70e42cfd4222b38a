// What the machines of a pool say to each other. It is all plain data: nothing here can carry code.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "distributed/wire/routes.h"

namespace tutti::wire {

/// Raise it with any change to what crosses, so that unlike builds refuse each other.
inline constexpr int kFormat = 2;

/// Names a plan, or all the parts of a tensor, that a worker keeps for rank 0. None is used twice.
using Handle = int64_t;
inline constexpr Handle kNoHandle = 0;

/// The worker replies with a `Description`.
struct Describe {
  /// As they were given to `configure`.
  std::optional<std::string> devices{};
  std::optional<std::string> memory{};
};

struct Description {
  Cluster cluster;
  /// For each device, whether it can reach other machines' without the host.
  std::vector<bool> direct{};
  std::vector<std::string> warnings{};
  /// The identity of its dataset. Empty if it has none.
  std::string dataset{};
};

/// Sets up and tries the direct links between these accelerators. The worker replies with a `Probe`.
struct Connect {
  struct Member {
    int device = 0;
    int rank = 0;
  };

  std::vector<Member> members{};
  uint64_t seed = 0;
  /// Of the smallest.
  int64_t memory = 0;
  /// For all of it.
  double seconds = 0;
};

/// The worst that was found on any link.
struct Probe {
  std::string fault{};
  double latency = 0;
  double seconds_per_byte = 0;
  /// What plans may use of each of the machine's devices, now that the links have taken theirs.
  Ints memory{};

  void add(const Probe& other) {
    if (fault.empty()) fault = other.fault;
    latency = std::max(latency, other.latency);
    seconds_per_byte = std::max(seconds_per_byte, other.seconds_per_byte);
  }
};

/// Times the link to `peer`, who gets the same command. The one that leads replies with a `LinkSpeed`.
struct Measure {
  int peer = 0;
  bool leads = false;
};

/// The pool that later commands speak of.
struct Open {
  Cluster cluster;
  /// It uses the links of the last `Connect`.
  bool direct = false;
};

struct Define {
  Handle handle = kNoHandle;
  /// An encoded `MachinePlan`.
  std::string plan{};
};

/// One of the tensors of a batch, which has a row for each sample.
struct Recipe {
  Ints indices{};
  /// The first sample's. Each further one has the next.
  int64_t seed = 0;
  int field = 0;
};

/// The worker replies with a `RunReply`. Every machine gets the same, and its size does not depend on their number.
struct RunRequest {
  struct NewNumber {
    int slot = 0;
    Number value{};
  };

  struct Load {
    int input = 0;
    Recipe recipe{};
  };

  Handle plan = kNoHandle;
  /// Those that differ from the last run of that plan, in order.
  std::vector<NewNumber> numbers{};
  /// These three have one for each of the plan's input shardings. One that no worker has, or has no value, has no
  /// handle.
  std::vector<Handle> inputs{};
  /// It is read for the last time.
  std::vector<bool> given{};
  /// It must not be overwritten.
  std::vector<bool> spared{};
  std::vector<Load> loads{};
  /// The outputs are kept under this handle and those that follow.
  Handle first_output = kNoHandle;
  /// Something has gone wrong already, so no input may be overwritten.
  bool failed = false;
  /// PyTorch's global switches.
  Ints flags{};
  bool flushes_denormals = false;
};

/// The worker replies with the times at which each node began and ended in the plan's last run, from that run's start.
struct AskTimes {
  Handle plan = kNoHandle;
};

/// The batch will soon be needed.
struct Announce {
  Recipe recipe{};
};

/// The tensor itself follows under `tag`.
struct Put {
  Handle handle = kNoHandle;
  int part = 0;
  int device = 0;
  Type type{};
  int tag = 0;
};

/// Asks for a tensor, as `type`, under `tag`.
struct Fetch {
  Handle handle = kNoHandle;
  int part = 0;
  Type type{};
  int tag = 0;
};

/// The program has ended. The worker replies with the same.
struct Stop {
  int status = 0;
};

struct Command {
  std::variant<Describe, Connect, Measure, Open, Define, RunRequest, Put, Fetch, Stop, AskTimes, Announce> body;
  /// These two come first.
  std::vector<Handle> freed{};
  bool resets_peaks = false;
};

/// What became of a worker's part in a run.
struct RunReply {
  struct Failure {
    std::string cause;
    /// As `Failure::Kind`.
    int kind = 0;
    /// -1 if no node is to blame.
    int node = -1;
  };

  struct Device {
    double flops = 0;
    double busy_seconds = 0;
    int64_t peak_bytes = 0;
    /// The nodes that ran whole for lack of a rule.
    std::vector<int> unsplit{};
  };

  std::optional<Failure> failure{};
  /// The nodes whose results were used, though they are wrong.
  std::vector<int> tainted{};
  bool all_tainted = false;
  /// For each input sharding, whether some of it has been overwritten.
  std::vector<bool> clobbered{};
  /// For each output sharding, whether this machine keeps all its own parts.
  std::vector<bool> kept{};
  std::vector<Device> devices{};
};

/// What every machine leaves in the store several times a second.
struct Heartbeat {
  int64_t count = 0;
  /// Rank 0's is the pool's.
  double timeout = 0;
  /// Changes whenever one of its devices finishes a step.
  int64_t progress = 0;
  std::string activity{};
};

}  // namespace tutti::wire
