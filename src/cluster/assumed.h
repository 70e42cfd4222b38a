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
};

AssumedFigures figures_of(Assumed hardware);

}  // namespace tutti
