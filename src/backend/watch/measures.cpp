#include "backend/watch/measures.h"

#include <ATen/ops/aminmax.h>

#include <algorithm>
#include <cmath>
#include <span>
#include <string_view>
#include <tuple>

namespace tutti {
namespace {

at::Tensor on_host(const at::Tensor& tensor) { return tensor.detach().cpu().contiguous(); }

}  // namespace

at::Tensor lock(const WeakTensor& tensor) {
  auto impl = tensor.lock();
  return impl ? at::Tensor(std::move(impl)) : at::Tensor();
}

bool is_measurable(const at::Tensor& tensor) {
  using c10::DispatchKey;
  // What is computed from one of these means nothing outside the transform that made it.
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Python, DispatchKey::Batched, DispatchKey::FuncTorchBatched,
                                           DispatchKey::FuncTorchGradWrapper, DispatchKey::Functionalize});
  return tensor.defined() && !tensor.key_set().has_any(kWrappers) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && !tensor.is_meta() && tensor.is_floating_point() && tensor.element_size() > 1 &&
         tensor.numel() > 0;
}

Peak::Peak(const at::Tensor& tensor) { std::tie(least_, greatest_) = at::aminmax(tensor.detach()); }

double Peak::read() const { return std::max(-least_.item<double>(), greatest_.item<double>()); }

at::Tensor summary_of(const at::Tensor& tensor) {
  // A sum of halves overflows.
  return tensor.element_size() == 2 ? tensor.detach().max() : tensor.detach().sum();
}

Sighting::State read_state(const at::Tensor& tensor) {
  using enum Sighting::State;
  const at::Tensor host = on_host(tensor).to(at::kDouble);
  const std::span values(host.const_data_ptr<double>(), host.numel());
  if (std::ranges::all_of(values, [](double value) { return std::isfinite(value); })) return kFinite;
  return std::ranges::any_of(values, [](double value) { return std::isnan(value); }) ? kNan : kInfinite;
}

size_t read_checksum(const at::Tensor& tensor) {
  const at::Tensor host = on_host(tensor);
  return std::hash<std::string_view>()({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
}

bool try_reading(c10::function_ref<void()> reads) {
  try {
    reads();
    return true;
  } catch (const std::exception& first) {
    // A deferred error or an interruption is raised once, and a missing value every time.
    try {
      reads();
    } catch (const std::exception& second) {
      if (std::string_view(first.what()) == second.what()) return false;
    }
    throw;
  }
}

}  // namespace tutti
