#include "runtime/comm/communicator.h"

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "runtime/comm/peer_communicator.h"

namespace tutti {
namespace {

/// Cores have one memory, so a transfer is a pointer.
class SharedMemoryCommunicator final : public Communicator {
 public:
  using Communicator::Communicator;

 private:
  at::Tensor carry(int node, std::span<const at::Tensor> sources) override {
    const at::Tensor& source = sources.front();
    if (const int sender = state.plan().steps[node].sender; sender != kHost)
      state.tallies[state.node(node).device].bytes_from[sender] += source.numel() * source.element_size();
    return source;
  }
};

}  // namespace

void Communicator::receive(int node) {
  c10::SmallVector<at::Tensor, 8> sources;
  for (const ValueId input : state.node(node).inputs) sources.push_back(state.values.use(input));
  if (!std::ranges::all_of(sources, &at::Tensor::defined)) return skip(node);
  if (state.faults.is_abandoned()) {
    state.faults.fail(Failure{kGivenUp});
    return skip(node);
  }
  try {
    at::Tensor result = carry(node, {sources.data(), sources.size()});
    if (!state.strides_seen.empty()) state.strides_seen[node] = result.strides().vec();
    state.values.set(state.node(node).outputs.front(), std::move(result));
  } catch (const std::exception& error) {
    state.faults.fail_at(node, error);
  }
}

std::unique_ptr<Communicator> make_communicator(RunState& run) {
  if (run.cluster().shared_memory) return std::make_unique<SharedMemoryCommunicator>(run);
  return run.program->itinerary ? make_c10d_communicator(run) : std::make_unique<PeerCommunicator>(run);
}

bool seems_passed(const Event& event) {
  constexpr double kGlance = 1e-5;
  try {
    return event.passed() || event.wait(kGlance);
  } catch (const std::exception&) {
    return true;
  }
}

}  // namespace tutti
