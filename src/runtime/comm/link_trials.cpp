#include "runtime/comm/link_trials.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace tutti {
namespace {

Checks::Check comparison(const LocalLinks::Sample& sample, const Event& done, const at::Tensor& sent,
                         const at::Tensor& received) {
  const auto judge = [sent, received] {
    const bool same = std::memcmp(sent.const_data_ptr(), received.const_data_ptr(), received.nbytes()) == 0;
    return std::string(same ? "" : "delivered wrong data");
  };
  return {sample.node, done, judge, sample.from};
}

}  // namespace

LinkTrials::LinkTrials(RunState& run)
    : run_(run),
      links_(*run.program->local_links),
      offers_(links_.samples.empty() ? 0 : run.hardware->size()),
      trials_(links_.samples.size()) {}

bool LinkTrials::is_direct(int sample) const {
  return run_.hardware->link(links_.samples[sample].from, links_.samples[sample].to).is_direct();
}

/// In whole words.
int64_t LinkTrials::bytes_for(int sample) const {
  const auto [from, to, node, source, bytes] = links_.samples[sample];
  const auto word = static_cast<int64_t>(sizeof(int64_t));
  return (std::min(bytes, trial_bytes(run_.cluster(), from, to)) / word + 1) * word;
}

void LinkTrials::fail(int sample, const std::exception& error) {
  const LocalLinks::Sample& own = links_.samples[sample];
  run_.faults.fail(run_.faults.blaming_memory(
      Failure::of("checking the link from " + run_.hardware->name_of_link(own.from, own.to), error),
      std::array{own.from, own.to}));
  run_.faults.taint_all();
}

void LinkTrials::begin(int device) {
  if (offers_.empty()) return;
  offer(device);
  offers_[device].is_made = true;
  run_.progress.wake();
  pull(device);
}

void LinkTrials::offer(int device) {
  int64_t bytes = 0;
  for (const int sample : links_.outgoing[device]) bytes = std::max(bytes, is_direct(sample) ? bytes_for(sample) : 0);
  if (bytes == 0) return;
  const Device& own = run_.hardware->device(device);
  try {
    const c10::StreamGuard current(own.side_stream(SideStream::kUpload));
    const at::Tensor words = random_words(bytes / static_cast<int64_t>(sizeof(int64_t)));
    const at::Tensor there = put(own, words);
    offers_[device].ready = Event::after(own.side_stream(SideStream::kUpload));
    offers_[device].on_host = words;
    offers_[device].on_device = there;
  } catch (const std::exception& error) {
    fail(links_.outgoing[device].front(), error);
  }
}

/// One buffer takes each sender's data in turn, and holds other data each time before.
void LinkTrials::pull(int device) {
  const Device& own = run_.hardware->device(device);
  at::Tensor buffer;
  for (const int sample : links_.incoming[device]) {
    const int from = links_.samples[sample].from;
    if (!is_direct(sample)) continue;
    const Offer& offer = offers_[from];
    run_.progress.wait(device, from, [&] { return offer.is_made.load(); });
    if (!offer.on_device.defined()) continue;
    try {
      const c10::Stream stream = own.side_stream(SideStream::kPull);
      const c10::StreamGuard current(stream);
      const int64_t bytes = bytes_for(sample);
      if (!buffer.defined() || buffer.numel() != bytes)
        buffer = at::empty({bytes}, at::TensorOptions(own.place()).dtype(at::kByte));
      offer.ready.block(stream);
      own.pull(buffer, 0, offer.on_device, 0, bytes, stream);
      const at::Tensor received = to_pinned(own, buffer);
      trials_[sample].done = Event::after(stream);
      trials_[sample].has_done = true;
      run_.checks.add(comparison(links_.samples[sample], trials_[sample].done, offer.on_host, received));
    } catch (const std::exception& error) {
      fail(sample, error);
    }
  }
}

void LinkTrials::note_sent(const std::vector<int>& samples, const at::Tensor& tensor) {
  const LocalLinks::Sample* last = nullptr;
  at::Tensor tail;
  for (const int sample : samples) {
    const LocalLinks::Sample& own = links_.samples[sample];
    if (!is_direct(sample)) continue;
    const int64_t count = std::min(own.bytes, kTailBytes);
    if (last == nullptr || last->source != own.source || last->bytes != own.bytes)
      tail = to_pinned(run_.hardware->device(own.from), byte_range(tensor, own.source + own.bytes - count, count));
    trials_[sample].sent_tail = tail;
    last = &own;
  }
}

int LinkTrials::sample_of(int node, int from, int64_t source) const {
  for (const int sample : links_.incoming[run_.node(node).device]) {
    if (const LocalLinks::Sample& own = links_.samples[sample];
        own.node == node && own.from == from && own.source == source)
      return trials_[sample].sent_tail.defined() ? sample : -1;
  }
  return -1;
}

at::Tensor LinkTrials::tail_received(int sample, const at::Tensor& tensor, int64_t end) const {
  const auto count = static_cast<int64_t>(trials_[sample].sent_tail.nbytes());
  return to_pinned(run_.hardware->device(links_.samples[sample].to), byte_range(tensor, end - count, count));
}

void LinkTrials::compare_tails(int sample, const at::Tensor& received, const Event& done) {
  run_.checks.add(comparison(links_.samples[sample], done, trials_[sample].sent_tail, received));
}

std::optional<StuckCopy> LinkTrials::stuck() const {
  for (const std::vector<int>& incoming : links_.incoming) {
    // The later ones only queue behind the first.
    const auto first = std::ranges::find_if(
        incoming, [&](int sample) { return trials_[sample].has_done && !seems_passed(trials_[sample].done); });
    if (first != incoming.end() && seems_passed(offers_[links_.samples[*first].from].ready))
      return StuckCopy{links_.samples[*first].node, links_.samples[*first].from};
  }
  return std::nullopt;
}

}  // namespace tutti
