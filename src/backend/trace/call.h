// What all alike calls of an op share.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ir/key.h"
#include "rules/signature.h"

namespace tutti {

/// An op with its constant arguments and the types of its results.
struct Call {
  /// `signature` is null if no rule has described it. Any thread may call it.
  Call(Node called, std::vector<std::optional<Type>> made, const Signature* signature = nullptr);

  /// Its inputs and its slots count from 0, and it has no outputs.
  Node node;
  /// None for a result that is undefined.
  std::vector<std::optional<Type>> results;
  /// Stands for all of it in a plan's key.
  int64_t id;
  /// Stands for all of it but its `sizes`. See `Outline`.
  int64_t structure = 0;
  Ints sizes;
  double work = 0;
};

/// The call of one of tutti's own nodes, which has one result. Cached; needs the context's lock.
std::shared_ptr<const Call> own_call(const char* op, std::span<const Arg> args, const Type& result);

/// These add the sizes above 1 to `sizes`, and all else to `structure`.
void outline(const Type& type, Key& structure, Ints& sizes);
void outline(const Sharding& sharding, Key& structure, Ints& sizes);

/// What reading or writing it once takes, as `Call::work` counts.
double work_of(const Type& type);

}  // namespace tutti
