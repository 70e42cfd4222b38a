// The figures that `TUTTI_ASSUME` plans with, in place of measured ones.
#pragma once

#include <optional>

#include "cluster/cluster.h"
#include "config/config.h"

namespace tutti {

struct AssumedFigures {
  /// Of an accelerator. A CPU device is always taken for a typical core, as `Speeds` is by default.
  Speeds speeds{};
  LinkSpeed peer{};
  LinkSpeed host{};
  /// Between machines. A model of GPU says nothing of it, so it is still measured.
  std::optional<LinkSpeed> network{};
  /// The network card of each GPU, in the machines that such GPUs are sold in.
  std::optional<LinkSpeed> card{};
  /// What such a GPU has free once CUDA has started. 0 for a CPU.
  int64_t free_bytes = 0;
};

AssumedFigures figures_of(Assumed hardware);

/// One machine with `count` such GPUs, on each of which plans may use `memory` bytes.
Cluster cluster_of(const AssumedFigures& figures, int count, int64_t memory);

/// What plans may use of a GPU's free memory.
int64_t usable_of(int64_t free);

}  // namespace tutti
