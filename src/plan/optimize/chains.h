// Elementwise work on an accelerator that runs only ATen's kernels, where a kernel costs most to launch: like chains of
// ops run as one, each op in one call for all of them, and in place wherever a value is no longer needed.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "plan/search/parallel_config.h"

namespace tutti {

bool can_chain(const Graph& program, const Node& node);

/// One node for `members`, in order, of which those results are kept that `stored` marks.
Node chain_of(std::span<const Node> members, const std::vector<bool>& stored);

/// Merges chains that are alike and independent, where no compute-bound node lies between them. Unless the policy
/// `batches_kernels`, a merged chain is no larger than the largest single one, since its temporaries are all alive at
/// once.
void batch_chains(Graph& program, MemoryPolicy memory);

/// The most temporaries that one member holds at once, besides its outputs.
int temporaries_of(const Chain& chain);

inline const Chain& chain_in(const Node& node) { return *std::get<std::shared_ptr<const Chain>>(*node.find("body")); }

}  // namespace tutti
