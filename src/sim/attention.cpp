// CUDA's flash, memory-efficient and cuDNN attention, with their restrictions and layouts, and with dropout masks that
// depend on the generator's offset as theirs do.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <span>

#include "sim/generator.h"
#include "sim/imitations.h"

namespace tutti::sim {
namespace {

using at::SDPBackend;
using at::Tensor;
using torch::jit::Stack;
using MaybeTensor = std::optional<Tensor>;

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kLargestFlashHead = 256;
constexpr int64_t kLargestCudnnHead = 128;
constexpr int64_t kQueryBlock = 32;
constexpr int64_t kWarp = 32;

bool is_16_bit(const Tensor& tensor) { return at::isReducedFloatingType(tensor.scalar_type()); }
bool has_whole_vectors(const Tensor& tensor) { return tensor.size(-1) * tensor.element_size() % kVectorBytes == 0; }
int64_t in_whole_blocks(int64_t queries) { return (queries + kQueryBlock - 1) / kQueryBlock * kQueryBlock; }

bool suits_cudnn(const Tensor& query, const Tensor& key, const Tensor& value) {
  return is_16_bit(query) && has_whole_vectors(query) && has_whole_vectors(value) &&
         std::max(query.size(3), value.size(3)) <= kLargestCudnnHead && key.size(2) > 1;
}

bool suits_flash(const Tensor& query, const Tensor& value) {
  return is_16_bit(query) && query.size(3) == value.size(3) && query.size(3) <= kLargestFlashHead;
}

bool suits_efficient(const Tensor& query, const Tensor& key, const Tensor& value) {
  return query.size(1) == key.size(1) && has_whole_vectors(query) && has_whole_vectors(value) &&
         query.scalar_type() != at::kDouble;
}

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask, double /*dropout*/,
               bool is_causal, std::optional<double> /*scale*/, bool grouped) {
  at::Context& flags = at::globalContext();
  const bool rows = query.stride(-1) == 1 && key.stride(-1) == 1 && value.stride(-1) == 1 &&
                    (!mask || mask->stride(-1) == 1) && (query.size(1) == key.size(1) || grouped);
  const auto can_use = [&](SDPBackend backend) {
    switch (backend) {
      case SDPBackend::cudnn_attention:
        return flags.userEnabledCuDNNSDP() && rows && suits_cudnn(query, key, value) &&
               (!mask || (mask->dim() != 3 && !mask->requires_grad()));
      case SDPBackend::flash_attention:
        return flags.userEnabledFlashSDP() && rows && suits_flash(query, value) && !mask &&
               (!is_causal || query.size(2) == key.size(2));
      case SDPBackend::efficient_attention:
        return flags.userEnabledMemEfficientSDP() && rows && suits_efficient(query, key, value);
      default:
        return backend == SDPBackend::math && flags.userEnabledMathSDP();
    }
  };
  auto order = flags.sDPPriorityOrder();
  // On an H100, PyTorch moves cuDNN to the front of its default order.
  if (order[0] == SDPBackend::flash_attention && order[1] == SDPBackend::efficient_attention &&
      order[2] == SDPBackend::math && order[3] == SDPBackend::cudnn_attention) {
    std::rotate(order.begin(), order.begin() + 3, order.begin() + 4);
  }
  const auto* chosen = std::ranges::find_if(order, can_use);
  TORCH_CHECK(chosen != order.end(), "No available kernel. Aborting execution.");
  return static_cast<int64_t>(*chosen);
}

void check_aligned(const Tensor& tensor, const char* name) {
  const auto aligned = [&](int64_t elements) { return elements * tensor.element_size() % kVectorBytes == 0; };
  TORCH_CHECK(tensor.stride(-1) == 1, name, ": the last dimension must be contiguous");
  TORCH_CHECK(aligned(tensor.storage_offset()), name, " is not correctly aligned");
  for (int64_t dim = 0; dim < 3; ++dim) {
    TORCH_CHECK(tensor.size(dim) == 1 || aligned(tensor.stride(dim)), name, " is not correctly aligned (stride ", dim,
                ")");
  }
}

/// Batch, positions, heads, features.
Tensor by_position(const Tensor& tensor) { return tensor.transpose(1, 2).contiguous().transpose(1, 2); }

Tensor laid_out_like(const Tensor& model, const Tensor& tensor) {
  return at::empty_strided(tensor.sizes(), at::infer_dense_strides(tensor.sizes(), model.strides()), tensor.options())
      .copy_(tensor);
}

uint64_t number_in(const Tensor& tensor, int64_t index = 0) {
  return static_cast<const uint64_t*>(tensor.const_data_ptr())[index];
}

class Problem {
 public:
  /// `first` is the position of the query.
  Problem(SDPBackend backend, const Stack& arguments, size_t first, const Tensor& bias, const c10::IValue& dropout,
          const c10::IValue& is_causal)
      : query(arguments[first].toTensor()),
        key(arguments[first + 1].toTensor()),
        value(arguments[first + 2].toTensor()),
        backend_(backend),
        bias_(bias),
        dropout_(dropout.toDouble()),
        causal_(is_causal.toBool()),
        scale_(arguments.back().toOptional<double>().value_or(1 / std::sqrt(static_cast<double>(query.size(3))))) {
    TORCH_CHECK(has_whole_vectors(query), "the head size must be a multiple of ", kVectorBytes, " bytes");
    check_aligned(query, "query");
    check_aligned(key, "key");
    check_aligned(value, "value");
    TORCH_CHECK(!bias.defined() || bias.dtype() == query.dtype(),
                "invalid dtype for bias - should match query's dtype");
    if (backend == SDPBackend::flash_attention) {
      TORCH_CHECK(suits_flash(query, value), "FlashAttention only supports fp16 and bf16 heads of one size up to 256");
    } else if (backend == SDPBackend::cudnn_attention) {
      TORCH_CHECK(suits_cudnn(query, key, value) && (!bias.defined() || bias.stride(-1) == 1),
                  "cuDNN Frontend error: No execution plans support the graph.");
    } else {
      TORCH_CHECK(suits_efficient(query, key, value), "cutlass: no kernel found to launch!");
      TORCH_CHECK(!bias.defined() || bias.sizes() == score_sizes(), "attn_bias: wrong shape");
      if (bias.defined()) check_aligned(bias, "attn_bias");
    }
  }

  PhiloxState draw() const {
    return dropout_ == 0 ? PhiloxState{} : reserve_draws(query.size(0) * query.size(1) * draws_per_head());
  }

  std::pair<Tensor, Tensor> forward(PhiloxState state) const {
    const Tensor all = scores();
    const Tensor logsumexp = all.logsumexp(-1);
    return {at::_safe_softmax(all, -1).mul_(kept(state)).matmul(per_query(value)).to(query.scalar_type()),
            logsumexp.masked_fill_(logsumexp.isneginf(), 0).contiguous()};
  }

  /// The gradients of the query, the key, the value and the scores.
  std::array<Tensor, 4> backward(const Tensor& narrow_grad, const Tensor& out, const Tensor& logsumexp,
                                 PhiloxState state) const {
    TORCH_CHECK(logsumexp.scalar_type() == at::kFloat, "logsumexp must be float");
    const Tensor grad = narrow_grad.to(at::kFloat);
    const Tensor weights = scores().sub_(logsumexp.unsqueeze(3)).exp_();
    const Tensor mask = kept(state);
    const Tensor of_scores =
        grad.matmul(per_query(value).mT()).mul_(mask).sub_(grad.mul(out).sum(-1, true)).mul_(weights);
    const auto per_key = [&](const Tensor& of) { return of.unflatten(1, {key.size(1), -1}).sum(2); };
    std::array all{of_scores.matmul(per_query(key)).mul_(scale_),
                   per_key(of_scores.mT().matmul(query.to(at::kFloat)).mul_(scale_)),
                   per_key(weights.mul(mask).mT().matmul(grad)), of_scores};
    for (Tensor& gradient : all) gradient = gradient.to(query.scalar_type());
    return all;
  }

  /// For the kernels whose gradients are laid out as their operands are.
  Stack like_operands(const std::array<Tensor, 4>& gradients) const {
    return {laid_out_like(query, gradients[0]), laid_out_like(key, gradients[1]), laid_out_like(value, gradients[2])};
  }

  Tensor query;
  Tensor key;
  Tensor value;

 private:
  std::vector<int64_t> score_sizes() const { return {query.size(0), query.size(1), query.size(2), key.size(2)}; }
  int64_t draws_per_head() const {
    return backend_ == SDPBackend::flash_attention ? kWarp : query.size(2) * key.size(2);
  }
  Tensor per_query(const Tensor& tensor) const {
    return tensor.to(at::kFloat).repeat_interleave(query.size(1) / key.size(1), 1);
  }

  Tensor scores() const {
    Tensor all = query.to(at::kFloat).matmul(per_query(key).mT()).mul_(scale_);
    if (bias_.defined()) all.add_(bias_);
    if (!causal_) return all;
    // Flash attention's last query attends to its last key.
    const int64_t shift = backend_ == SDPBackend::flash_attention ? key.size(2) - query.size(2) : 0;
    return all.masked_fill_(at::ones({query.size(2), key.size(2)}, at::kBool).triu_(shift + 1), -INFINITY);
  }

  /// The factor of each weight. Nothing is known of cuDNN's draws, so here no offset gives a shard of its mask.
  Tensor kept(PhiloxState state) const {
    if (dropout_ == 0) return at::ones({}, at::kFloat);
    const Tensor factors = at::empty(score_sizes(), at::kFloat);
    const uint64_t per_head = query.size(2) * key.size(2);
    const auto all = std::span(factors.mutable_data_ptr<float>(), factors.numel());
    for (uint64_t i = 0; i < all.size(); ++i) {
      at::Philox4_32 engine(state.seed, i, state.offset);
      if (backend_ == SDPBackend::flash_attention)
        engine = at::Philox4_32(state.seed, i % per_head, state.offset + i / per_head * kWarp);
      if (backend_ == SDPBackend::efficient_attention) engine = at::Philox4_32(state.seed, 0, state.offset + i);
      all[i] = engine() * 0x1p-32 < dropout_ ? 0 : static_cast<float>(1 / (1 - dropout_));
    }
    return factors;
  }

  SDPBackend backend_;
  Tensor bias_;
  double dropout_;
  bool causal_;
  double scale_;
};

Tensor tensor_of(uint64_t number) { return at::scalar_tensor(static_cast<int64_t>(number), at::kLong); }

void check_by_position(const Tensor& out) {
  TORCH_CHECK(out.transpose(1, 2).is_contiguous(), "sim: out must have its positions outside its heads");
}

// NOLINTBEGIN(performance-unnecessary-value-param): the signature of an imitation
Stack flash(const c10::OperatorHandle& /*op*/, Stack arguments) {
  const Problem problem(SDPBackend::flash_attention, arguments, 0, {}, arguments[3], arguments[4]);
  const PhiloxState state = problem.draw();
  const auto [out, logsumexp] = problem.forward(state);
  const Tensor both = at::empty({2}, at::kUInt64);
  std::ranges::copy(std::array{state.seed, state.offset}, static_cast<uint64_t*>(both.mutable_data_ptr()));
  Stack results{laid_out_like(problem.query, out), logsumexp, Tensor(), Tensor()};
  torch::jit::push(results, out.size(2), problem.key.size(2), both, at::empty({}, at::kUInt64),
                   at::empty({0}, out.options()));
  return results;
}

Stack flash_backward(const c10::OperatorHandle& /*op*/, Stack arguments) {
  const Problem problem(SDPBackend::flash_attention, arguments, 1, {}, arguments[10], arguments[11]);
  const Tensor& state = arguments[12].toTensor();
  TORCH_CHECK(state.scalar_type() == at::kUInt64 && state.numel() == 2, "sim: rng_state must be two of uint64");
  TORCH_CHECK(arguments[5].toTensor().is_contiguous(), "sim: logsumexp must be contiguous");
  check_by_position(arguments[4].toTensor());
  return problem.like_operands(problem.backward(arguments[0].toTensor(), arguments[4].toTensor(),
                                                arguments[5].toTensor(), {number_in(state), number_in(state, 1)}));
}

Stack efficient(const c10::OperatorHandle& /*op*/, Stack arguments) {
  const Problem problem(SDPBackend::efficient_attention, arguments, 0, tensor_in(arguments[3]), arguments[5],
                        arguments[6]);
  const PhiloxState state = problem.draw();
  const auto [out, logsumexp] = problem.forward(state);
  const int64_t kept = arguments[4].toBool() ? in_whole_blocks(out.size(2)) : 0;
  return {by_position(out), at::constant_pad_nd(logsumexp, {0, kept - out.size(2)}, INFINITY), tensor_of(state.seed),
          tensor_of(state.offset)};
}

Stack efficient_backward(const c10::OperatorHandle& /*op*/, Stack arguments) {
  const Problem problem(SDPBackend::efficient_attention, arguments, 1, tensor_in(arguments[4]), arguments[9],
                        arguments[11]);
  const Tensor& logsumexp = arguments[6].toTensor();
  const int64_t queries = problem.query.size(2);
  TORCH_CHECK(logsumexp.is_contiguous() && logsumexp.size(2) == in_whole_blocks(queries) &&
                  logsumexp.slice(2, queries).isposinf().all().item().toBool(),
              "LSE is not correctly aligned");
  check_by_position(arguments[5].toTensor());
  const auto [query, key, value, scores] =
      problem.backward(arguments[0].toTensor(), arguments[5].toTensor(), logsumexp.narrow(2, 0, queries),
                       {number_in(arguments[7].toTensor()), number_in(arguments[8].toTensor())});
  return {by_position(query), by_position(key), by_position(value),
          arguments[10].toBoolList().get(3) ? scores : Tensor()};
}

Stack cudnn(const c10::OperatorHandle& /*op*/, Stack arguments) {
  const Problem problem(SDPBackend::cudnn_attention, arguments, 0, tensor_in(arguments[3]), arguments[5], arguments[6]);
  const PhiloxState state = problem.draw();
  const auto [out, logsumexp] = problem.forward(state);
  Stack results{laid_out_like(problem.query, out), logsumexp.unsqueeze(3), Tensor(), Tensor()};
  torch::jit::push(results, out.size(2), problem.key.size(2), tensor_of(state.seed), tensor_of(state.offset), Tensor());
  return results;
}

Stack cudnn_backward(const c10::OperatorHandle& /*op*/, Stack arguments) {
  const Problem problem(SDPBackend::cudnn_attention, arguments, 1, tensor_in(arguments[8]), arguments[13],
                        arguments[14]);
  const Tensor& grad = arguments[0].toTensor();
  const Tensor& out = arguments[4].toTensor();
  const Tensor& logsumexp = arguments[5].toTensor();
  const std::vector<int64_t> strides = at::infer_dense_strides(out.sizes(), problem.query.strides());
  for (int64_t dim = 0; dim < out.dim(); ++dim) {
    TORCH_CHECK(out.size(dim) == 1 || (out.stride(dim) == strides[dim] && grad.stride(dim) == strides[dim]),
                "sim: cuDNN's cached graph may take the output and its gradient to be laid out as the query is");
  }
  TORCH_CHECK(logsumexp.dim() == 4 && logsumexp.is_contiguous(), "sim: logsumexp must be as the forward pass gave it");
  return problem.like_operands(problem.backward(
      grad, out, logsumexp.squeeze(3), {number_in(arguments[6].toTensor()), number_in(arguments[7].toTensor())}));
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

Imitation attention_imitation(std::string_view name) {
  if (name == "aten::_scaled_dot_product_flash_attention") return flash;
  if (name == "aten::_scaled_dot_product_flash_attention_backward") return flash_backward;
  if (name == "aten::_scaled_dot_product_efficient_attention") return efficient;
  if (name == "aten::_scaled_dot_product_efficient_attention_backward") return efficient_backward;
  if (name == "aten::_scaled_dot_product_cudnn_attention") return cudnn;
  if (name == "aten::_scaled_dot_product_cudnn_attention_backward") return cudnn_backward;
  return nullptr;
}

void register_attention_choice(torch::Library& aten) { aten.impl("_fused_sdp_choice", TORCH_FN(choose)); }

}  // namespace tutti::sim
