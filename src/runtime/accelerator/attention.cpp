// Attention by CUDA's fused kernels where PyTorch's own choice allows, and by its formula elsewhere. Only the output
// and the logsumexp pass from the forward node to the backward one, so each chooses for itself.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/accelerator/call.h"

namespace tutti {
namespace {

using at::SDPBackend;
using at::Tensor;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// The fused kernels load this many bytes at a time.
constexpr int64_t kVectorBytes = 16;
/// The memory-efficient kernel keeps its logsumexp for whole blocks of queries, with infinities after the last.
constexpr int64_t kQueryBlock = 32;
/// Some GPUs lack flash attention's backward kernel above this, which PyTorch minds only for tensors that need one.
constexpr int64_t kLargestFlashHead = 192;

Tensor padded(const Tensor& tensor, int64_t multiple, double value = 0) {
  const int64_t missing = (multiple - tensor.size(-1) % multiple) % multiple;
  return missing == 0 ? tensor : at::constant_pad_nd(tensor, {0, missing}, value);
}

bool is_aligned(const Tensor& tensor) {
  const auto whole_vectors = [&](int64_t elements) { return elements * tensor.element_size() % kVectorBytes == 0; };
  return tensor.stride(-1) == 1 && whole_vectors(tensor.storage_offset()) &&
         std::ranges::all_of(tensor.strides().slice(0, tensor.dim() - 1), whole_vectors);
}

/// With rows of whole vectors. The zeros that may be added change no product.
Tensor vectorised(const Tensor& tensor) {
  const Tensor rows = padded(tensor, kVectorBytes / tensor.element_size());
  return is_aligned(rows) ? rows : rows.clone(at::MemoryFormat::Contiguous);
}

class Attention {
 public:
  explicit Attention(const DeviceCall& call)
      : query_(call.tensor("query")),
        key_(call.tensor("key")),
        value_(call.tensor("value")),
        bias_(call.tensor("bias")),
        features_(query_.size(3)),
        causal_(call["is_causal"].toBool()),
        scale_(call["scale"].isNone() ? 1 / std::sqrt(static_cast<double>(features_)) : call["scale"].toDouble()) {
    if (query_.scalar_type() == at::kDouble || (bias_.defined() && bias_.dtype() != query_.dtype())) return;
    for (Tensor* tensor : {&query_, &key_, &value_}) *tensor = vectorised(*tensor);
    if (bias_.defined()) align_bias();
    backend_ = choose();
  }

  Results forward() const {
    if (backend_ == SDPBackend::flash_attention) {
      const auto results = at::_scaled_dot_product_flash_attention(query_, key_, value_, 0, causal_, false, scale_);
      return {trimmed(std::get<0>(results)), std::get<1>(results)};
    }
    if (backend_ == SDPBackend::efficient_attention) {
      const auto results = at::_scaled_dot_product_efficient_attention(query_, per_query(key_), per_query(value_),
                                                                       optional_bias(), true, 0, causal_, scale_);
      return {trimmed(std::get<0>(results)), std::get<1>(results).narrow(2, 0, query_.size(2))};
    }
    const Tensor scores = scores_of(widen(query_), widen(per_query(key_)));
    Tensor logsumexp = scores.logsumexp(-1);
    // As the fused kernels have it for a query that may attend to nothing.
    logsumexp.masked_fill_(logsumexp.isneginf(), 0);
    return {trimmed(at::_safe_softmax(scores, -1).matmul(widen(per_query(value_)))), logsumexp};
  }

  Results backward(const Tensor& grad, const Tensor& out, const Tensor& logsumexp) const {
    // Without dropout, the kernels don't read their seeds.
    if (backend_ == SDPBackend::flash_attention) {
      const Tensor seed = at::empty({2}, query_.options().dtype(at::kUInt64));
      const auto [query, key, value] = at::_scaled_dot_product_flash_attention_backward(
          by_position(grad), query_, key_, value_, by_position(out), logsumexp.contiguous(), {}, {}, query_.size(2),
          key_.size(2), 0, causal_, seed, seed[0], scale_);
      return {trimmed(query), trimmed(key), trimmed(value)};
    }
    if (backend_ == SDPBackend::efficient_attention) {
      const Tensor seed = at::empty({}, at::kLong);
      const auto [query, key, value, bias] = at::_scaled_dot_product_efficient_attention_backward(
          by_position(grad), query_, per_query(key_), per_query(value_), bias_, by_position(out),
          vectorised(padded(logsumexp, kQueryBlock, kInfinity).contiguous()), seed, seed, 0, {true, true, true, false},
          causal_, scale_);
      return {trimmed(query), per_key(trimmed(key)), per_key(trimmed(value))};
    }
    const Tensor query = widen(trimmed(query_));
    const Tensor key = widen(per_query(trimmed(key_)));
    const Tensor wide_grad = widen(grad);
    const Tensor weights = scores_of(query, key).sub_(logsumexp.unsqueeze(-1)).exp_();
    const Tensor grad_weights = wide_grad.matmul(widen(per_query(trimmed(value_))).mT());
    const Tensor grad_scores = grad_weights.sub_(wide_grad.mul(widen(out)).sum(-1, true)).mul_(weights).mul_(scale_);
    return {grad_scores.matmul(key), per_key(grad_scores.mT().matmul(query)), per_key(weights.mT().matmul(wide_grad))};
  }

 private:
  /// The kernel broadcasts nothing itself, and wants aligned rows of any length.
  void align_bias() {
    Ints sizes = without_repeats(bias_).sizes().vec();
    sizes.back() = key_.size(2);
    Tensor rows = without_repeats(bias_).expand(sizes);
    if (!is_aligned(rows)) rows = vectorised(rows).narrow(-1, 0, key_.size(2));
    bias_ = rows.expand({query_.size(0), query_.size(1), query_.size(2), key_.size(2)});
  }

  SDPBackend ask(const Tensor& key, const Tensor& value) const {
    return static_cast<SDPBackend>(
        at::_fused_sdp_choice(query_, key, value, optional_bias(), 0, causal_, scale_, key.size(1) != query_.size(1)));
  }

  /// PyTorch names only its favourite, which may be cuDNN. A GPU that can run that has the other two as well.
  SDPBackend choose() const {
    SDPBackend favourite = ask(key_, value_);
    // Flash attention aligns a causal mask with the last key, and everything else with the first.
    if ((favourite == SDPBackend::flash_attention || favourite == SDPBackend::cudnn_attention) &&
        at::globalContext().userEnabledFlashSDP() && !bias_.defined() && query_.size(3) <= kLargestFlashHead &&
        (!causal_ || query_.size(2) == key_.size(2))) {
      return SDPBackend::flash_attention;
    }
    if (favourite == SDPBackend::math && groups() > 1) {
      const Tensor repeated = key_.narrow(1, 0, 1).expand({-1, query_.size(1), -1, -1});
      favourite = ask(repeated, repeated);
    }
    const bool fused = favourite != SDPBackend::math && at::globalContext().userEnabledMemEfficientSDP();
    return fused ? SDPBackend::efficient_attention : SDPBackend::math;
  }

  Tensor scores_of(const Tensor& query, const Tensor& key) const {
    Tensor scores = query.matmul(key.mT()).mul_(scale_);
    if (bias_.defined()) scores.add_(bias_);
    if (!causal_) return scores;
    return scores.masked_fill_(at::ones({query.size(2), key.size(2)}, query.options().dtype(at::kBool)).triu_(1),
                               -kInfinity);
  }

  /// The backward kernels take for granted the layout that the forward ones give.
  static Tensor by_position(const Tensor& tensor) {
    return vectorised(tensor.transpose(1, 2).contiguous()).transpose(1, 2);
  }

  std::optional<Tensor> optional_bias() const { return bias_.defined() ? std::optional(bias_) : std::nullopt; }
  Tensor trimmed(const Tensor& tensor) const { return tensor.narrow(3, 0, features_); }

  /// How many heads of the queries share one of the keys'.
  int64_t groups() const { return query_.size(1) / key_.size(1); }

  Tensor per_query(const Tensor& tensor) const {
    return groups() == 1 ? tensor : tensor.unsqueeze(2).expand({-1, -1, groups(), -1, -1}).flatten(1, 2);
  }

  Tensor per_key(const Tensor& grad) const { return groups() == 1 ? grad : grad.unflatten(1, {-1, groups()}).sum(2); }

  Tensor query_;
  Tensor key_;
  Tensor value_;
  Tensor bias_;
  int64_t features_;
  bool causal_;
  double scale_;
  SDPBackend backend_ = SDPBackend::math;
};

/// The kernels put the batch outermost, and `nn.MultiheadAttention` the positions. As one sample with all the heads,
/// its operands have the kernels' layout, and its results need no copy.
bool suits_one_sample(const DeviceCall& call) {
  constexpr int64_t kMostHeads = 65'535;
  const auto folds = [&](const char* name) {
    const Tensor tensor = call.tensor(name);
    return tensor.stride(0) == tensor.size(1) * tensor.stride(1) && tensor.stride(2) > tensor.stride(0);
  };
  const Tensor query = call.tensor("query");
  return !call.tensor("bias").defined() && query.size(0) * query.size(1) <= kMostHeads &&
         std::ranges::all_of(std::array{"query", "key", "value"}, folds);
}

Results attend(DeviceCall& call) {
  const int64_t batch = call.tensor("query").size(0);
  const bool as_one = suits_one_sample(call);
  for (const char* name : {"query", "key", "value", "grad", "out", "logsumexp"}) {
    if (as_one && call.takes(name)) call.set(name, call.tensor(name).flatten(0, 1).unsqueeze(0));
  }
  const Attention attention(call);
  Results results = call.takes("grad")
                        ? attention.backward(call.tensor("grad"), call.tensor("out"), call.tensor("logsumexp"))
                        : attention.forward();
  for (Tensor& result : results) {
    if (as_one) result = result[0].unflatten(0, {batch, -1});
  }
  return results;
}

}  // namespace

std::vector<LoweringRow> attention_lowerings() {
  return {{"tutti::attention tutti::attention_backward", {attend, true}}};
}

}  // namespace tutti
