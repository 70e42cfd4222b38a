// CUDA's flash and memory-efficient attention, with their restrictions and layouts, computed by the CPU's flash kernel.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <limits>

#include "sim/imitations.h"

namespace tutti::sim {
namespace {

using at::SDPBackend;
using at::Tensor;
using torch::jit::Stack;
using MaybeTensor = std::optional<Tensor>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kVectorBytes = 16;
constexpr int64_t kLargestFlashHead = 256;
constexpr int64_t kLargestCudnnHead = 128;
constexpr int64_t kQueryBlock = 32;

bool is_16_bit(const Tensor& tensor) { return at::isReducedFloatingType(tensor.scalar_type()); }
bool has_whole_vectors(const Tensor& tensor) { return tensor.size(-1) * tensor.element_size() % kVectorBytes == 0; }
int64_t in_whole_blocks(int64_t queries) { return (queries + kQueryBlock - 1) / kQueryBlock * kQueryBlock; }

int64_t choose(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask, double /*dropout*/,
               bool is_causal, std::optional<double> /*scale*/, bool grouped) {
  const at::Context& flags = at::globalContext();
  const bool same_heads = query.size(1) == key.size(1);
  const bool rows = query.stride(-1) == 1 && key.stride(-1) == 1 && value.stride(-1) == 1 &&
                    (!mask || mask->stride(-1) == 1) && (same_heads || grouped);
  SDPBackend choice = SDPBackend::math;
  if (flags.userEnabledCuDNNSDP() && rows && is_16_bit(query) && has_whole_vectors(query) &&
      query.size(3) <= kLargestCudnnHead && key.size(2) > 1) {
    choice = SDPBackend::cudnn_attention;
  } else if (flags.userEnabledFlashSDP() && rows && is_16_bit(query) && !mask && query.size(3) <= kLargestFlashHead &&
             (!is_causal || query.size(2) == key.size(2))) {
    choice = SDPBackend::flash_attention;
  } else if (flags.userEnabledMemEfficientSDP() && rows && same_heads && has_whole_vectors(query) &&
             query.scalar_type() != at::kDouble) {
    choice = SDPBackend::efficient_attention;
  }
  return static_cast<int64_t>(choice);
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

struct Problem {
  /// `first` is the position of the query.
  Problem(const Stack& arguments, size_t first, const c10::IValue& dropout, const c10::IValue& is_causal)
      : query(arguments[first].toTensor()),
        key(arguments[first + 1].toTensor()),
        value(arguments[first + 2].toTensor()),
        causal(is_causal.toBool()),
        scale(arguments.back().toOptional<double>()) {
    TORCH_CHECK_NOT_IMPLEMENTED(dropout.toDouble() == 0, "sim's attention has no dropout");
    TORCH_CHECK(has_whole_vectors(query), "the head size must be a multiple of ", kVectorBytes, " bytes");
    check_aligned(query, "query");
    check_aligned(key, "key");
    check_aligned(value, "value");
  }

  void as_flash() {
    TORCH_CHECK(is_16_bit(query), "FlashAttention only support fp16 and bf16 data type");
    TORCH_CHECK(query.size(3) <= kLargestFlashHead, "FlashAttention only supports head dimension at most 256");
    if (!causal || query.size(2) == key.size(2)) return;
    // Its last query attends to its last key.
    bias = at::full({query.size(2), key.size(2)}, -kInfinity, query.options()).triu_(key.size(2) - query.size(2) + 1);
    causal = false;
  }

  void as_efficient(const Tensor& given) {
    TORCH_CHECK(query.scalar_type() != at::kDouble, "cutlass: no kernel found to launch!");
    TORCH_CHECK(query.size(1) == key.size(1), "query and key must have the same number of heads");
    if (!given.defined()) return;
    TORCH_CHECK(given.dtype() == query.dtype(), "invalid dtype for bias - should match query's dtype");
    TORCH_CHECK(given.sizes() == at::IntArrayRef({query.size(0), query.size(1), query.size(2), key.size(2)}),
                "attn_bias: wrong shape");
    check_aligned(given, "attn_bias");
    bias = given;
  }

  std::pair<Tensor, Tensor> forward() const {
    const auto [out, logsumexp] =
        at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, bias, scale);
    return {by_position(out), logsumexp.contiguous()};
  }

  Stack backward(const Tensor& grad, const Tensor& out, const Tensor& logsumexp) const {
    TORCH_CHECK(out.transpose(1, 2).is_contiguous(), "sim: out must have the layout that the forward kernel gives");
    TORCH_CHECK(logsumexp.scalar_type() == at::kFloat, "logsumexp must be float");
    const auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad.contiguous(), query, key, value, out, by_position(logsumexp), 0, causal, bias, scale);
    return {by_position(of_query), by_position(of_key), by_position(of_value)};
  }

  Tensor query;
  Tensor key;
  Tensor value;
  MaybeTensor bias;
  bool causal;
  std::optional<double> scale;
};

// NOLINTBEGIN(performance-unnecessary-value-param): the signature of an imitation
Stack flash(const c10::OperatorHandle& /*op*/, Stack arguments) {
  Problem problem(arguments, 0, arguments[3], arguments[4]);
  problem.as_flash();
  const auto [out, logsumexp] = problem.forward();
  return {out,
          logsumexp,
          Tensor(),
          Tensor(),
          problem.query.size(2),
          problem.key.size(2),
          at::empty({2}, at::kUInt64),
          at::empty({}, at::kUInt64),
          at::empty({0}, out.options())};
}

Stack flash_backward(const c10::OperatorHandle& /*op*/, Stack arguments) {
  Problem problem(arguments, 1, arguments[10], arguments[11]);
  problem.as_flash();
  TORCH_CHECK(arguments[5].toTensor().is_contiguous(), "sim: logsumexp must be contiguous");
  return problem.backward(arguments[0].toTensor(), arguments[4].toTensor(), arguments[5].toTensor());
}

Stack efficient(const c10::OperatorHandle& /*op*/, Stack arguments) {
  Problem problem(arguments, 0, arguments[5], arguments[6]);
  problem.as_efficient(tensor_in(arguments[3]));
  const auto [out, logsumexp] = problem.forward();
  const int64_t kept = arguments[4].toBool() ? in_whole_blocks(out.size(2)) : 0;
  return {out, at::constant_pad_nd(logsumexp, {0, kept - out.size(2)}, kInfinity), at::empty({}, at::kLong),
          at::empty({}, at::kLong)};
}

Stack efficient_backward(const c10::OperatorHandle& /*op*/, Stack arguments) {
  Problem problem(arguments, 1, arguments[9], arguments[11]);
  problem.as_efficient(tensor_in(arguments[4]));
  TORCH_CHECK_NOT_IMPLEMENTED(!arguments[10].toBoolList().get(3), "sim's attention gives its bias no gradient");
  const Tensor& logsumexp = arguments[6].toTensor();
  const int64_t queries = problem.query.size(2);
  TORCH_CHECK(logsumexp.is_contiguous() && logsumexp.size(2) == in_whole_blocks(queries) &&
                  logsumexp.slice(2, queries).isposinf().all().item().toBool(),
              "LSE is not correctly aligned");
  Stack grads = problem.backward(arguments[0].toTensor(), arguments[5].toTensor(), logsumexp.narrow(2, 0, queries));
  grads.emplace_back(Tensor());
  return grads;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

Imitation attention_imitation(std::string_view name) {
  if (name == "aten::_scaled_dot_product_flash_attention") return flash;
  if (name == "aten::_scaled_dot_product_flash_attention_backward") return flash_backward;
  if (name == "aten::_scaled_dot_product_efficient_attention") return efficient;
  if (name == "aten::_scaled_dot_product_efficient_attention_backward") return efficient_backward;
  return nullptr;
}

void register_attention_choice(torch::Library& aten) { aten.impl("_fused_sdp_choice", TORCH_FN(choose)); }

}  // namespace tutti::sim
