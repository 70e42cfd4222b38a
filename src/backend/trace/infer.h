// Finds the types of a call's results without running it.
#pragma once

#include <memory>
#include <vector>

#include "backend/trace/arguments.h"
#include "backend/trace/call.h"

namespace tutti {

/// The types and strides of a call's results. All calls with the same key share it.
struct OutputMetadata {
  /// Its results are the new values of the tensors that the op writes to, and then its fresh ones.
  std::shared_ptr<const Call> call;
  /// The strides that stock PyTorch gives each result.
  std::vector<Ints> strides;
  /// For each of the op's returns that is a fresh list, its length.
  std::vector<size_t> list_lengths{};
};

/// The shapes come from the op's rule. Dtypes, strides and all other checks come from the stock kernel, which is tried
/// on a miniature of the call. Null if there is no rule, or if either finds fault with the call.
std::shared_ptr<const OutputMetadata> infer(const Arguments& arguments);

/// For another library's op, from its fake kernel. Null if it has none, if that finds fault with the call or cannot
/// tell, or if the op does more than make and write tensors.
std::shared_ptr<const OutputMetadata> infer_by_fake_kernel(const Arguments& arguments);

}  // namespace tutti
