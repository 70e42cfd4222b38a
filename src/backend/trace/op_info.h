// What the recorder works out once about each op of the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "rules/table.h"

namespace tutti {

struct OpInfo {
  explicit OpInfo(c10::OperatorHandle handle);

  c10::OperatorHandle op;
  std::string name;
  /// It is ATen's or tutti's. Anyone else's op is recorded only if it has a fake kernel or a rule.
  bool is_builtin;
  /// The positions of the arguments that it writes to.
  std::vector<size_t> written;

  /// The op itself, or the functional form of an in-place or `out=` op, if that has a rule. Its arguments are the first
  /// of this op's, and its results are what this op writes.
  std::optional<c10::OperatorHandle> ruled;
  const Rule* rule = nullptr;

  /// For each argument, whether it is a scalar that a launch supplies.
  std::vector<bool> is_slot;
  /// Without a rule, calls with the same types of arguments give the same types of results, so one call tells them.
  bool learnable = false;
  /// It takes no tensor, so its scalars may decide its shape, as with `arange`.
  bool is_factory = true;
  /// It takes lengths or indices on the CPU beside tensors on the device.
  bool mixes_devices = false;
  /// Stock PyTorch refuses to write to a tensor that shares only some of its elements with an operand.
  bool refuses_overlap = false;
};

/// Any thread may call it. Only ATen's and tutti's ops, which are never unregistered, are remembered.
std::shared_ptr<const OpInfo> info_for(const c10::OperatorHandle& op);

}  // namespace tutti
