#include "backend/device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>
#include <ATen/core/TensorBase.h>

#include <array>
#include <cstring>
#include <mutex>

namespace tutti {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  /// With the device's own key, it would draw ops on CPU tensors into this backend.
  Generator() : GeneratorImpl({c10::kPrivateUse1, 0}, c10::DispatchKeySet(c10::DispatchKey::CustomRNGKeyId)) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_[0]; }
  void set_offset(uint64_t offset) override { state_[1] = offset; }
  uint64_t get_offset() const override { return state_[1]; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof state_, "The state of tutti's generator has ", sizeof state_, " bytes, not ",
                state.numel(), ". Is it another device's?");
    std::memcpy(state_.data(), state.data(), sizeof state_);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof state_}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), state_.data(), sizeof state_);
    return state.getIntrusivePtr();
  }

 private:
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator;
    copy->state_ = state_;
    return copy;
  }

  std::array<uint64_t, 2> state_{c10::default_rng_seed_val, 0};
};

}  // namespace

at::Generator new_generator() { return at::make_generator<Generator>(); }

const at::Generator& default_generator() {
  static const auto* const generator = [] {
    auto* made = new at::Generator(new_generator());
    made->seed();
    return made;
  }();
  return *generator;
}

uint64_t draw_seed(const std::optional<at::Generator>& generator) {
  const at::Generator& chosen = generator && generator->defined() ? *generator : default_generator();
  TORCH_CHECK(chosen.device().is_privateuseone() || chosen.device().is_cpu(),
              "Expected a 'tutti' or 'cpu' device type for generator but found '", chosen.device().type(), "'");
  c10::GeneratorImpl& impl = *chosen.unsafeGetGeneratorImpl();
  const std::scoped_lock lock(impl.mutex_);
  if (chosen.device().is_cpu()) return chosen.get<at::CPUGeneratorImpl>()->random64();
  at::Philox4_32 mixer(impl.current_seed(), impl.get_offset());
  impl.set_offset(impl.get_offset() + 1);
  const uint64_t high = mixer();
  return high << 32 | mixer();
}

}  // namespace tutti
