// Recurrent layers by cuDNN.
#include <ATen/ops/_cudnn_rnn.h>
#include <ATen/ops/_cudnn_rnn_backward.h>
#include <ATen/ops/_cudnn_rnn_flatten_weight.h>
#include <ATen/ops/_foreach_copy.h>

#include "ir/key.h"
#include "runtime/gpu/call.h"
#include "runtime/ops/rnn_formula.h"
#include "runtime/ops/rnn_reserve.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::Tensor;

class CudnnRnn {
 public:
  explicit CudnnRnn(const DeviceCall& call)
      : all_{.input = call.tensor("input").contiguous(),
             .hx = call.tensor("hx").contiguous(),
             .cx = call.tensor("cx").defined() ? call.tensor("cx").contiguous() : Tensor(),
             .weights = call["weights"].toTensorVector(),
             .mode = static_cast<RnnMode>(call["mode"].toInt()),
             .bidirectional = call["bidirectional"].toBool(),
             .batch_sizes = call["batch_sizes"].toIntVector()},
        mode_(call["mode"].toInt()),
        projected_(all_.has_projections() ? all_.hx.size(2) : 0) {
    TORCH_CHECK_NOT_IMPLEMENTED(!call["reverse"].toBool(), "cuDNN has no layer that only runs backwards");
    pack_weights();
  }

  Results forward(bool train) const {
    const auto [output, hy, cy, reserve, weights] = run_forward(train);
    return {output, hy, cy, train ? make_reserve(all_.reserve_sizes(), {reserve}) : Tensor()};
  }

  Results backward(const DeviceCall& call) const {
    const std::vector<Tensor> kept = claim_reserve(call.tensor("reserve"));
    const auto [input, hx, cx, weights] = at::_cudnn_rnn_backward(
        all_.input, all_.weights, all_.weights_per_cell(), packed_, all_.hx, all_.cx,
        call.tensor("output").contiguous(), call.tensor("grad_output"), call.tensor("grad_hy"), call.tensor("grad_cy"),
        mode_, all_.hidden_size(), projected_, all_.layers(), false, 0, true, all_.bidirectional, all_.batch_sizes, {},
        kept.empty() ? std::get<3>(run_forward(true)) : kept.front(),
        {true, true, all_.cx.defined(), call["weight_grads"].toBool()});
    Results results{input, hx, cx};
    results.insert(results.end(), weights.begin(), weights.end());
    return results;
  }

 private:
  /// Where cuDNN wants each weight in its one buffer.
  struct Packing {
    int64_t size = 0;
    Ints offsets;
  };

  /// Dropout comes between two nodes, so that its mask is the same under any plan.
  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> run_forward(bool train) const {
    return at::_cudnn_rnn(all_.input, all_.weights, all_.weights_per_cell(), packed_, all_.hx, all_.cx, mode_,
                          all_.hidden_size(), projected_, all_.layers(), false, 0, train, all_.bidirectional,
                          all_.batch_sizes, {});
  }

  /// The first time, PyTorch packs them one by one. That tells their places, so that one kernel will do from then on.
  void pack_weights() {
    thread_local LruCache<Packing> packings(64);
    Key key;
    key.add_list(Ints{static_cast<int64_t>(all_.input.device().type()), static_cast<int64_t>(all_.input.scalar_type()),
                      mode_, all_.directions()});
    for (const Tensor& weight : all_.weights) key.add_list(span_of(weight.sizes()));
    std::vector<Tensor> places;
    places.reserve(all_.weights.size());
    if (const Packing* known = packings.find(key)) {
      int64_t used = 0;
      packed_ = all_.input.new_empty({known->size});
      for (const Tensor& weight : all_.weights) {
        places.push_back(packed_.narrow(0, known->offsets[places.size()], weight.numel()).view(weight.sizes()));
        used += weight.numel();
      }
      // It has room for biases even if the layer has none.
      if (used < known->size) packed_.zero_();
      at::_foreach_copy_(places, all_.weights);
    } else {
      // These are made to point into the buffer.
      for (const Tensor& weight : all_.weights) places.push_back(weight.contiguous().alias());
      packed_ = at::_cudnn_rnn_flatten_weight(places, all_.weights_per_cell(), all_.input.size(-1), mode_,
                                              all_.hidden_size(), projected_, all_.layers(), false, all_.bidirectional);
      Packing packing{packed_.numel(), {}};
      for (const Tensor& place : places) packing.offsets.push_back(place.storage_offset());
      packings.insert(key, std::move(packing));
    }
    all_.weights = std::move(places);
  }

  RnnOperands all_;
  int64_t mode_;
  int64_t projected_;
  Tensor packed_;
};

}  // namespace

std::vector<LoweringRow> rnn_lowerings() {
  return {{"tutti::rnn", {[](DeviceCall& call) { return CudnnRnn(call).forward(call["train"].toBool()); }, true}},
          {"tutti::rnn_backward", {[](DeviceCall& call) { return CudnnRnn(call).backward(call); }, true}}};
}

}  // namespace tutti
