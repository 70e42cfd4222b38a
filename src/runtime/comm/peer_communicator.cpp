#include "runtime/comm/peer_communicator.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/tensors.h"

namespace tutti {

PeerCommunicator::PeerCommunicator(RunState& run) : Communicator(run), trials_(run) {}

void PeerCommunicator::start_run() {
  const LocalLinks& links = *state.program->local_links;
  const auto is_staged = [&](int from, int to) { return state.hardware->link(from, to).is_staged(); };
  if (std::ranges::none_of(links.samples, [&](const LocalLinks::Sample& one) { return is_staged(one.from, one.to); }))
    return;
  for (const auto& [send, readers] : links.readers) {
    const int from = state.node(send).device;
    if (std::ranges::any_of(readers.devices, [&](int to) { return is_staged(from, to); }))
      staged_[send].readers_left = static_cast<int>(readers.devices.size());
  }
}

void PeerCommunicator::send(int node, const at::Tensor& tensor) {
  const auto readers = state.program->local_links->readers.find(node);
  if (readers == state.program->local_links->readers.end()) return;
  trials_.note_sent(readers->second.samples, tensor);
  const auto staged = staged_.find(node);
  if (staged == staged_.end()) return;
  const Device& own = state.hardware->device(state.node(node).device);
  own.record_event().block(own.side_stream(SideStream::kDownload));
  staged->second.copy = download(own, tensor, own.side_stream(SideStream::kDownload));
}

/// Each reader asks once. Without a tensor if there is no such copy.
Arrival PeerCommunicator::take_staged(int send) {
  const auto staged = staged_.find(send);
  if (staged == staged_.end()) return {};
  Arrival copy = staged->second.copy;
  if (--staged->second.readers_left == 0) staged->second.copy = {};
  return copy;
}

SideStream PeerCommunicator::stream_for(int node) const {
  const Node& own = state.node(node);
  return own.op == OpKind::kCollective && body_of<Pulls>(own).in_background ? SideStream::kBackgroundPull
                                                                            : SideStream::kPull;
}

at::Tensor PeerCommunicator::carry(int node, std::span<const at::Tensor> sources) {
  const Node& own = state.node(node);
  const Device& device = state.hardware->device(own.device);
  const int sender = state.plan().steps[node].sender;
  const at::Tensor& first = sources.front();
  if (own.op == OpKind::kOffload) return host_copies_.offload(node, first);
  if (own.op == OpKind::kFetch) return host_copies_.fetch(node, first);
  const bool is_transfer = own.op == OpKind::kTransfer;
  at::Tensor result = target_of(node);
  if (is_transfer && (sender == kHost || !state.hardware->device(sender).stream() || !device.stream())) {
    const Arrival staged = sender == kHost ? Arrival{} : take_staged(state.plan().steps[node].events.front());
    staged.done.wait();
    const Arrival arrival = upload(device, staged.tensor.defined() ? staged.tensor : first, result);
    state.progress.events(node) = {arrival.room, arrival.done};
    if (sender != kHost) state.tallies[own.device].bytes_from[sender] += first.numel() * first.element_size();
    return arrival.tensor;
  }
  try {
    const Type& type = state.plan().program.values[own.outputs.front()];
    if (!result.defined())
      result = is_transfer ? empty_like_on(device, first)
                           : at::empty_strided(type.shape, dense_strides(type.shape, type.order),
                                               at::TensorOptions(device.place()).dtype(to_aten(type.dtype)));
    const std::array whole{Pulls::Copy{sender, 0, 0, first.numel()}};
    pull(node, sources, is_transfer ? std::span<const Pulls::Copy>(whole) : body_of<Pulls>(own).copies, result);
  } catch (...) {
    skip(node);
    throw;
  }
  return result;
}

void PeerCommunicator::pull(int node, std::span<const at::Tensor> sources, std::span<const Pulls::Copy> copies,
                            const at::Tensor& result) {
  const int to = state.node(node).device;
  const Device& device = state.hardware->device(to);
  const c10::Stream stream = device.side_stream(stream_for(node));
  Progress::Events& events = state.progress.events(node);
  events.room = device.record_event();
  events.room.block(stream);
  const c10::StreamGuard current(stream);
  const auto item = static_cast<int64_t>(result.itemsize());
  c10::SmallVector<std::pair<int, at::Tensor>, 8> tails;
  for (size_t i = 0; i < copies.size(); ++i) {
    const auto [from, source, target, count, repeats, source_step, target_step] = copies[i];
    const int send = state.plan().steps[node].events[i];
    if (count == 0) continue;
    TORCH_CHECK(
        sources[i].dtype() == result.dtype() && source + (repeats - 1) * source_step + count <= sources[i].numel(),
        "its source is ", to_text(type_of(sources[i])));
    if (from != to) state.tallies[to].bytes_from[from] += repeats * count * item;
    const auto staged = staged_.find(send);
    const bool is_staged = staged != staged_.end() && state.hardware->link(from, to).is_staged();
    if (from != to) (is_staged ? staged->second.copy.done : state.progress.events(send).done).block(stream);
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
      const int64_t read = (source + repeat * source_step) * item;
      const int64_t written = (target + repeat * target_step) * item;
      if (is_staged) {
        byte_range(result, written, count * item)
            .copy_(byte_range(staged->second.copy.tensor, read, count * item), true);
      } else {
        device.pull(result, written, sources[i], read, count * item, stream);
      }
    }
    if (const int sample = is_staged ? -1 : trials_.sample_of(node, from, source * item); sample >= 0)
      tails.emplace_back(sample, trials_.tail_received(sample, result, (target + count) * item));
  }
  events.done = Event::after(stream);
  for (const auto& [sample, tail] : tails) trials_.compare_tails(sample, tail, events.done);
  for (const int send : state.plan().steps[node].events) take_staged(send);
}

/// Some copies may have begun, and the senders take the node's event for the end of all that reads their tensors.
void PeerCommunicator::skip(int node) {
  const Device& device = state.hardware->device(state.node(node).device);
  try {
    for (const int send : state.plan().steps[node].events) device.await(take_staged(send).done);
    if (device.stream()) device.await(Event::after(device.side_stream(stream_for(node))));
    state.progress.events(node).done = device.record_event();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed copies nothing more
  }
}

}  // namespace tutti
