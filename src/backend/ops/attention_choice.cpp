#include "backend/ops/attention_choice.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "backend/device/context.h"
#include "rules/families/attention.h"
#include "runtime/tensors.h"

namespace tutti {
namespace {

using at::SDPBackend;
using at::Tensor;
using sdp::sdp_params;

bool fits_a_node(const sdp_params& call) {
  const auto is_plain = [&](const Tensor* tensor) {
    return tensor->dim() == 4 && tensor->numel() > 0 && tensor->stride(3) == 1 &&
           tensor->dtype() == call.query.dtype() && tensor->size(0) == call.query.size(0);
  };
  const auto& [query, key, value, mask, dropout, is_causal, grouped] = call;
  const at::ScalarType dtype = query.scalar_type();
  return std::ranges::all_of(std::array{&query, &key, &value}, is_plain) &&
         (dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16) &&
         query.size(3) == key.size(3) && key.size(1) == value.size(1) && key.size(2) == value.size(2) &&
         (query.size(1) == key.size(1) || (grouped && query.size(1) % key.size(1) == 0)) && dropout >= 0 &&
         dropout < 1 &&
         (!mask || (mask->dim() >= 2 &&
                    at::is_expandable_to(mask->sizes(), {query.size(0), query.size(1), query.size(2), key.size(2)})));
}

bool has_cpu_kernel(const sdp_params& call) {
  const std::optional<Tensor>& mask = call.attn_mask;
  return call.dropout == 0 && call.query.size(3) == call.value.size(3) &&
         (!mask || (!mask->requires_grad() && mask->dim() != 3));
}

/// A script that demands one of CUDA's kernels gets the CPU's.
bool allows_cpu_kernel() {
  const at::Context& flags = at::globalContext();
  return flags.userEnabledFlashSDP() || !flags.userEnabledMathSDP();
}

/// The fused op has no forward derivative and no batching rule.
bool is_transformed(const sdp_params& call) {
  const auto is_wrapped = [](const Tensor& tensor) {
    return tensor.defined() &&
           (tensor.key_set().has(c10::DispatchKey::FuncTorchBatched) ||
            tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper) || tensor._fw_grad(0).defined());
  };
  return is_wrapped(call.query) || is_wrapped(call.key) || is_wrapped(call.value) ||
         is_wrapped(call.attn_mask.value_or(Tensor()));
}

/// What the choice of a kernel depends on, beside PyTorch's flags.
struct AttentionQuestion {
  explicit AttentionQuestion(const sdp_params& call)
      : query(call.query.sizes().vec()),
        key(call.key.sizes().vec()),
        value(call.value.sizes().vec()),
        mask(call.attn_mask ? call.attn_mask->sizes().vec() : Ints{}),
        dtype(call.query.scalar_type()),
        dropout(call.dropout),
        causal(call.is_causal),
        // A checkpoint's two forward passes, of which only one is tracked, must draw the same mask.
        trains(dropout > 0 || call.query.requires_grad() || call.key.requires_grad() || call.value.requires_grad()),
        learns_mask(call.attn_mask && call.attn_mask->requires_grad()) {}

  Key with_flags(uint64_t pool) const {
    Key all;
    all.reserve(48);
    for (const Ints* sizes : {&query, &key, &value, &mask}) all.add_list(*sizes);
    all.add(static_cast<int64_t>(pool));
    all.add(static_cast<int64_t>(dtype));
    all.add_double(dropout);
    at::Context& flags = at::globalContext();
    for (const bool flag : {causal, trains, learns_mask, flags.userEnabledMathSDP(), flags.userEnabledFlashSDP(),
                            flags.userEnabledMemEfficientSDP(), flags.userEnabledCuDNNSDP(),
                            flags.deterministicAlgorithms(), flags.deterministicAlgorithmsWarnOnly()}) {
      all.add(flag ? 1 : 0);
    }
    for (const SDPBackend backend : flags.sDPPriorityOrder()) all.add(static_cast<int64_t>(backend));
    return all;
  }

  /// PyTorch's answer, which needs tensors on the device but not their memory.
  SDPBackend ask(c10::Device device) const {
    const c10::InferenceMode tracked(false);
    const PlainDispatch plain;
    const at::AutoGradMode with_gradients(true);
    const auto outline = [&](const Ints& sizes, bool requires_grad) {
      Tensor tensor = at::empty({0}, at::TensorOptions(device).dtype(dtype));
      tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
      tensor.set_requires_grad(requires_grad);
      return tensor;
    };
    return static_cast<SDPBackend>(
        at::_fused_sdp_choice(outline(query, trains), outline(key, trains), outline(value, trains),
                              mask.empty() ? std::nullopt : std::optional(outline(mask, learns_mask)), dropout, causal,
                              std::nullopt, query[1] != key[1]));
  }

  Ints query;
  Ints key;
  Ints value;
  Ints mask;
  at::ScalarType dtype;
  double dropout;
  bool causal;
  bool trains;
  bool learns_mask;
};

bool suits_flash(const AttentionQuestion& question) {
  // Some GPUs lack flash attention's backward kernel above this.
  constexpr int64_t kLargestFlashHead = 192;
  // Flash attention aligns a causal mask with the last key, and everything else with the first.
  return question.mask.empty() && question.query[3] == question.value[3] && question.query[3] <= kLargestFlashHead &&
         (!question.causal || question.query[2] == question.key[2]);
}

/// In place of cuDNN, whose mask cannot be drawn shard by shard. A GPU that has cuDNN's kernel has the other two.
AttentionKernel splittable_kernel(const AttentionQuestion& question) {
  at::Context& flags = at::globalContext();
  for (const SDPBackend backend : flags.sDPPriorityOrder()) {
    if (backend == SDPBackend::flash_attention && flags.userEnabledFlashSDP() && suits_flash(question))
      return AttentionKernel::kFlash;
    if (backend == SDPBackend::efficient_attention && flags.userEnabledMemEfficientSDP())
      return AttentionKernel::kEfficient;
  }
  return AttentionKernel::kCudnn;
}

AttentionKernel kernel_on(c10::Device device, AttentionQuestion question) {
  constexpr int64_t kVector = 8;
  SDPBackend backend = question.ask(device);
  // Padding the features, or repeating the keys' heads, costs less than writing out the scores.
  if (backend == SDPBackend::math) {
    for (Ints* sizes : {&question.query, &question.key, &question.value})
      sizes->back() = (sizes->back() + kVector - 1) / kVector * kVector;
    backend = question.ask(device);
  }
  if (backend == SDPBackend::math && question.key[1] != question.query[1]) {
    question.key[1] = question.value[1] = question.query[1];
    return question.ask(device) == SDPBackend::math ? AttentionKernel::kFormula : AttentionKernel::kEfficient;
  }
  switch (backend) {
    case SDPBackend::cudnn_attention:
      return question.dropout > 0 ? splittable_kernel(question) : AttentionKernel::kCudnn;
    case SDPBackend::flash_attention:
      return AttentionKernel::kFlash;
    case SDPBackend::efficient_attention:
      return question.key[1] == question.query[1] ? AttentionKernel::kEfficient : AttentionKernel::kGroupedEfficient;
    default:
      return AttentionKernel::kFormula;
  }
}

/// What PyTorch chooses on most GPUs.
AttentionKernel usual_kernel(const AttentionQuestion& question) {
  if (question.dtype == at::kDouble) return AttentionKernel::kFormula;
  if (question.dtype != at::kFloat && suits_flash(question)) return AttentionKernel::kFlash;
  return question.key[1] == question.query[1] ? AttentionKernel::kEfficient : AttentionKernel::kGroupedEfficient;
}

std::optional<Ints> kernels_on(const Hardware& hardware, const AttentionQuestion& question) {
  using enum AttentionKernel;
  // Where GPUs differ, one that chose a kernel can run those before it too.
  constexpr std::array kOldestFirst{kFormula, kEfficient, kGroupedEfficient, kFlash, kCudnn};
  const auto* oldest = kOldestFirst.end();
  for (int device = 0; device < hardware.size(); ++device) {
    if (!hardware.is_local(device) || !hardware.cluster().devices[device].accelerator) continue;
    const AttentionKernel kernel =
        hardware.is_imagined() ? usual_kernel(question) : kernel_on(hardware.device(device).place(), question);
    oldest = std::min(oldest, std::ranges::find(kOldestFirst, kernel));
  }
  if (oldest == kOldestFirst.end() || *oldest == kFormula) return std::nullopt;
  Ints kernels{static_cast<int64_t>(*oldest)};
  // The GPUs of other machines cannot be asked.
  if (hardware.process_group() != nullptr && question.dropout == 0) {
    const at::Context& flags = at::globalContext();
    if (flags.userEnabledMemEfficientSDP() && *oldest != kEfficient)
      kernels.push_back(static_cast<int64_t>(kEfficient));
    if (flags.userEnabledMathSDP()) kernels.push_back(static_cast<int64_t>(kFormula));
  }
  return kernels;
}

std::optional<Ints> remembered_kernels(const Pool& pool, const AttentionQuestion& question) {
  struct Answers {
    std::mutex mutex;
    LruCache<std::optional<Ints>> cache{1024};
  };
  static auto* const answers = new Answers;
  const Key key = question.with_flags(pool.id());
  std::unique_lock lock(answers->mutex);
  if (const auto* known = answers->cache.find(key)) return *known;
  // PyTorch may warn, which takes the GIL.
  lock.unlock();
  std::optional<Ints> kernels = kernels_on(pool.hardware(), question);
  lock.lock();
  return answers->cache.insert(key, std::move(kernels));
}

}  // namespace

std::optional<Ints> attention_kernels(const sdp_params& call) {
  if (!fits_a_node(call)) return std::nullopt;
  const std::shared_ptr<Pool> pool = Context::get().pool();
  const auto& devices = pool->hardware().cluster().devices;
  const auto gpus = std::ranges::count_if(devices, [](const auto& device) { return device.accelerator; });
  if ((gpus < std::ssize(devices) || is_transformed(call)) && !has_cpu_kernel(call)) return std::nullopt;
  if (gpus == 0) return allows_cpu_kernel() ? std::optional(Ints{}) : std::nullopt;
  // No fused kernel of CUDA's takes a bias that is wider than the query.
  if (call.attn_mask && call.attn_mask->is_floating_point() && call.attn_mask->dtype() != call.query.dtype())
    return std::nullopt;
  return remembered_kernels(*pool, AttentionQuestion(call));
}

}  // namespace tutti
