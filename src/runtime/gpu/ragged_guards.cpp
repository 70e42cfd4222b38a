// The guards of `embedding_bag` and `ctc_loss`, whose offsets and lengths decide which memory their kernels read.
#include <ATen/ops/arange.h>

#include <algorithm>

#include "devices/link.h"
#include "runtime/gpu/guards.h"

namespace tutti {
namespace {

using at::Tensor;

std::string outside_table(int64_t index) {
  return c10::str("embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be ", index);
}

std::string outside_bags(int64_t bag) { return c10::str("embedding_bag: there is no bag ", bag); }

std::string judge_offsets(const Tensor& copy, int64_t count) {
  const Tensor plain = copy.to(at::kLong).contiguous();
  const auto offsets = std::span(plain.const_data_ptr<int64_t>(), plain.numel());
  if (offsets.front() != 0)
    return "offsets[0] has to be 0, i.e., the first sequence in the mini-batch has to start from position 0";
  if (offsets.back() > count) return c10::str("offsets[-1] can not be greater than input's length ", count);
  return std::ranges::is_sorted(offsets) ? "" : "embedding_bag: offsets must not decrease";
}

Results embedding_bag(DeviceCall& call) {
  const int64_t count = call.tensor("indices").numel();
  const int64_t rows = call.tensor("weight").size(0);
  call.frame().check_later(call.tensor("offsets"), [count](const Tensor& copy) { return judge_offsets(copy, count); });
  const Tensor offsets = call.tensor("offsets").clamp(0, count);
  offsets[0].zero_();
  call.set("offsets", std::get<0>(offsets.cummax(0)));
  return run_with(call, "indices", below(rows), outside_table);
}

Results embedding_bag_backward(DeviceCall& call) {
  const int64_t rows = call.takes("weight") ? call.tensor("weight").size(0) : call["num_weights"].toInt();
  // Only the kernel for maxima reads their rows, which are -1 for an empty bag, and it reads nothing else.
  if (const Tensor maxima = call.tensor("maximum_indices"); maxima.defined() && maxima.dim() == 2)
    return run_with(call, "maximum_indices", {-1, rows - 1}, outside_table);
  call.set("offset2bag", harmless(call, call.tensor("offset2bag"), below(call.tensor("grad").size(0)), outside_bags));
  return run_with(call, "indices", below(rows), outside_table);
}

/// ATen's kernels take the lengths on the host, and wait for the device too.
Results ctc_loss(DeviceCall& call) {
  const Device& device = *call.frame().device;
  const Tensor lengths = download(device, call.tensor("lengths"), *device.stream()).tensor;
  device.record_event().wait();
  call.set("lengths", lengths);
  const int64_t labels = call.tensor("log_probs").size(2);
  // A target may be padded with anything.
  call.frame().check_later(call.tensor("targets"), [lengths, labels](const Tensor& copy) -> std::string {
    const Tensor counts = at::arange(copy.size(1)).lt(lengths.narrow(1, 1, 1));
    if (copy.lt(0).logical_or_(copy.ge(labels)).logical_and_(counts).any().item<bool>())
      return c10::str("ctc_loss: a target has a label that is not in [0, ", labels, ")");
    return {};
  });
  call.set("targets", call.tensor("targets").clamp(0, labels - 1));
  return call.run();
}

}  // namespace

std::vector<LoweringRow> ragged_lowerings() {
  return {
      {"tutti::embedding_bag", {embedding_bag}},
      {"aten::_embedding_bag_dense_backward aten::_embedding_bag_per_sample_weights_backward",
       {embedding_bag_backward}},
      {"tutti::ctc_loss tutti::ctc_loss_backward", {ctc_loss}},
  };
}

}  // namespace tutti
