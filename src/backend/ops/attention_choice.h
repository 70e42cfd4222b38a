// Decides at the user's line how attention will run. So `sdpa_kernel` is obeyed as it stands there, and the kernel, on
// which a dropout mask depends, is the same under any plan.
#pragma once

#include <ATen/native/transformers/sdp_utils_cpp.h>

#include <optional>

#include "ir/type.h"

namespace tutti {

/// The `kernels` of a node for this call, or none if ATen is to decompose it. Throws stock's error if the user has
/// disabled every kernel that a GPU of the pool has for it.
std::optional<Ints> attention_kernels(const sdp::sdp_params& call);

}  // namespace tutti
