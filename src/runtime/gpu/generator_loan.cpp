#include "runtime/gpu/generator_loan.h"

#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/IPUHooksInterface.h>

#include <array>
#include <mutex>
#include <optional>
#include <utility>

namespace tutti {
namespace {

/// The generator's own lock cannot be held throughout, since the kernels take it.
class GeneratorLoan {
 public:
  GeneratorLoan(at::Generator generator, uint64_t seed, uint64_t offset)
      : generator_(std::move(generator)), seed_(seed) {
    const std::scoped_lock lock(generator_.mutex());
    owners_seed_ = generator_.current_seed();
    owners_offset_ = generator_.get_offset();
    generator_.set_current_seed(seed);
    generator_.set_offset(offset);
  }

  ~GeneratorLoan() {  // NOLINT(bugprone-exception-escape): it sets a state that the generator had before
    const std::scoped_lock lock(generator_.mutex());
    if (generator_.current_seed() != seed_) return;
    generator_.set_current_seed(owners_seed_);
    generator_.set_offset(owners_offset_);
  }

  GeneratorLoan(const GeneratorLoan&) = delete;
  GeneratorLoan& operator=(const GeneratorLoan&) = delete;

  /// None if its owner has seeded it.
  std::optional<uint64_t> offset() {
    const std::scoped_lock lock(generator_.mutex());
    return generator_.current_seed() == seed_ ? std::optional(generator_.get_offset()) : std::nullopt;
  }

 private:
  at::Generator generator_;
  uint64_t seed_;
  uint64_t owners_seed_ = 0;
  uint64_t owners_offset_ = 0;
};

}  // namespace

void with_generator_at(c10::Device device, uint64_t seed, uint64_t offset, uint64_t draws,
                       c10::function_ref<void()> launch) {
  // A pool may list one GPU twice.
  static std::array<std::mutex, 64> borrowers;
  const std::scoped_lock one_at_a_time(borrowers[static_cast<size_t>(device.index()) % borrowers.size()]);
  const at::Generator& generator = device.is_cuda() ? at::detail::getCUDAHooks().getDefaultGenerator(device.index())
                                                    : at::detail::getIPUHooks().getDefaultGenerator(device.index());
  for (std::optional<uint64_t> previous;;) {
    GeneratorLoan loan(generator, seed, offset);
    launch();
    const std::optional<uint64_t> reached = loan.offset();
    // Twice the same offset means that this PyTorch's kernel reserves another amount.
    if (reached && (reached == offset + draws || reached == previous)) return;
    previous = reached;
  }
}

}  // namespace tutti
