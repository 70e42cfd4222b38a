// A small call that has the dtypes, strides and mistakes of a large one.
#pragma once

#include <optional>

#include "rules/signature.h"

namespace tutti {

/// A node, and its signature with the sizes that it is to be tried at.
struct Miniature {
  Node node;
  Signature signature;
};

/// Every factor that can be split has size 2. The rule has checked all that depends on those.
Miniature smallest_shard(Node node, Signature signature);

/// The same, with the large dimensions that cannot be split made shorter too. That keeps their differences and their
/// whole ratios, as between the images of a strided convolution. Any other relation is lost, so the kernel may refuse
/// it although the call is right. None if the smallest shard is small already, or the rule declines.
std::optional<Miniature> shortened(Node node, Signature signature, std::span<const Type> operands);

}  // namespace tutti
