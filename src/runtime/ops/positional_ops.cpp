// tutti's own ops whose elements depend on their index in the whole result, so that any shard can be made alone.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linspace.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/random.h"
#include "runtime/ops/define.h"

namespace tutti {
namespace {

using at::IntArrayRef;
using at::Scalar;
using at::ScalarType;
using at::Tensor;
using kernels::kRandomBlock;

template <typename T>
using Block = std::array<T, kRandomBlock>;

/// The shard that `window` names (see `Rule::positional`), or without one the whole. `make(index)` gives a block of
/// the whole. Blocks are always made in full, so an element is computed by the same instructions in any shard.
template <typename Make>
Tensor shard_of_blocks(IntArrayRef size, IntArrayRef window, Make make) {
  using T = typename decltype(make(0))::value_type;
  const Tensor result = at::empty(size, c10::CppTypeToScalarType<T>::value);
  T* const out = static_cast<T*>(result.mutable_data_ptr());
  // The shard has `run` adjacent elements out of every `period`, from `first` on.
  const int64_t run = window.empty() ? result.numel() : window[0] * window[3];
  const int64_t period = window.empty() ? 0 : window[0] * window[1];
  const int64_t first = window.empty() ? 0 : window[0] * window[2];
  at::parallel_for(0, result.numel(), 128 * kRandomBlock, [&](int64_t at, int64_t end) {
    Block<T> block{};
    int64_t made = -1;
    while (at < end) {
      const int64_t index = at / run * period + first + at % run;
      if (index / kRandomBlock != made) block = make(made = index / kRandomBlock);
      const int64_t count = std::min({kRandomBlock - index % kRandomBlock, run - at % run, end - at});
      std::copy_n(block.begin() + index % kRandomBlock, count, out + at);
      at += count;
    }
  });
  return result;
}

/// `change` of each of the random numbers that `source` gives.
template <typename Raw, typename Change>
Tensor draw(IntArrayRef size, IntArrayRef window, const Scalar& seed, void (*source)(uint64_t, uint64_t, Raw*),
            Change change) {
  return shard_of_blocks(size, window, [&, key = static_cast<uint64_t>(seed.toLong())](int64_t index) {
    Block<Raw> raw;
    source(key, index, raw.data());
    Block<decltype(change(Raw{}))> block;
    for (int64_t i = 0; i < kRandomBlock; ++i) block[i] = change(raw[i]);
    return block;
  });
}

/// In [0, 1).
float unit(uint32_t bits) { return static_cast<float>(static_cast<int32_t>(bits >> 8)) * 0x1p-24F; }
double unit(uint64_t bits) { return static_cast<double>(static_cast<int64_t>(bits >> 11)) * 0x1p-53; }

template <typename T, typename Wide>
auto spread_over(const Scalar& from, const Scalar& to) {
  return [low = from.to<Wide>(), width = to.to<Wide>() - from.to<Wide>(), high = T(to.to<Wide>())](auto bits) {
    const T value(low + unit(bits) * width);
    // Rounding may reach the open end.
    return value == high ? T(low) : value;
  };
}

Tensor uniform(IntArrayRef size, ScalarType dtype, const Scalar& seed, const Scalar& from, const Scalar& to,
               IntArrayRef window) {
  const kernels::RandomBlocks& blocks = kernels::random_blocks();
  if (dtype == at::kDouble) return draw(size, window, seed, blocks.bits64, spread_over<double, double>(from, to));
  if (dtype == at::kHalf) return draw(size, window, seed, blocks.bits32, spread_over<at::Half, float>(from, to));
  if (dtype == at::kBFloat16)
    return draw(size, window, seed, blocks.bits32, spread_over<at::BFloat16, float>(from, to));
  return draw(size, window, seed, blocks.bits32, spread_over<float, float>(from, to)).to(dtype);
}

template <typename T>
auto scale_and_shift(const Scalar& mean, const Scalar& deviation) {
  return [shift = static_cast<T>(mean.toDouble()), scale = static_cast<T>(deviation.toDouble())](T z) {
    return shift + z * scale;
  };
}

Tensor normal(IntArrayRef size, ScalarType dtype, const Scalar& seed, const Scalar& mean, const Scalar& deviation,
              IntArrayRef window) {
  const kernels::RandomBlocks& blocks = kernels::random_blocks();
  if (dtype == at::kDouble) return draw(size, window, seed, blocks.normal64, scale_and_shift<double>(mean, deviation));
  return draw(size, window, seed, blocks.normal32, scale_and_shift<float>(mean, deviation)).to(dtype);
}

Tensor exponential(IntArrayRef size, ScalarType dtype, const Scalar& seed, const Scalar& rate, IntArrayRef window) {
  const auto invert = [rate = rate.toDouble()](uint64_t bits) { return -std::log1p(-unit(bits)) / rate; };
  return draw(size, window, seed, kernels::random_blocks().bits64, invert).to(dtype);
}

Tensor bernoulli(IntArrayRef size, ScalarType dtype, const Scalar& seed, const Scalar& p, IntArrayRef window) {
  // With 31 bits, the threshold of a certainty fits in a word too.
  const auto below = [limit = static_cast<uint32_t>(std::llround(p.toDouble() * 0x1p31))](uint32_t bits) {
    return bits >> 1 < limit;
  };
  return draw(size, window, seed, kernels::random_blocks().bits32, below).to(dtype);
}

Tensor integers(IntArrayRef size, ScalarType dtype, const Scalar& seed, const Scalar& least, const Scalar& most,
                IntArrayRef window) {
  const auto base = static_cast<uint64_t>(least.toLong());
  const __uint128_t count = __uint128_t{static_cast<uint64_t>(most.toLong()) - base} + 1;
  // The high half of a product is as even as a remainder, and needs no division.
  const auto fold = [=](uint64_t bits) { return static_cast<int64_t>(base + (bits * count >> 64)); };
  return draw(size, window, seed, kernels::random_blocks().bits64, fold).to(dtype);
}

/// `T` is what the elements are stored as, and `Wide` what they are computed in.
template <typename T, typename Wide>
Tensor progression(IntArrayRef size, IntArrayRef window, Wide start, Wide step) {
  return shard_of_blocks(size, window, [=](int64_t index) {
    Block<T> block;
    for (int64_t i = 0; i < kRandomBlock; ++i)
      block[i] = static_cast<T>(start + step * static_cast<Wide>(index * kRandomBlock + i));
    return block;
  });
}

Tensor arange(IntArrayRef size, ScalarType dtype, const Scalar& start, const Scalar& step, IntArrayRef window) {
  if (at::isFloatingType(dtype)) return progression<double>(size, window, start.toDouble(), step.toDouble()).to(dtype);
  // Unsigned, because the last block goes on past the end and may overflow there.
  return progression<int64_t, uint64_t>(size, window, start.toLong(), step.toLong()).to(dtype);
}

/// Never split: it is short, and how the stock kernel rounds depends on its length.
Tensor linspace(IntArrayRef size, ScalarType dtype, const Scalar& start, const Scalar& end) {
  return at::linspace(start, end, c10::multiply_integers(size), dtype).view(size);
}

/// The parameters of a distribution, if all lie between 0 and `most`.
Tensor checked(const Tensor& self, double most, std::string_view message) {
  if (self.numel() == 0) return self.clone();
  const auto [least, greatest] = self.aminmax();
  TORCH_CHECK(least.item<double>() >= 0 && greatest.item<double>() <= most, message);
  return self.clone();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tutti, m) {
  const auto define = [&](const std::string& name, const char* numbers, auto function) {
    m.def((name + "(int[] size, ScalarType dtype, " + numbers + ", int[] window=[]) -> Tensor").c_str(),
          everywhere(function));
  };
  define("uniform", "Scalar seed, Scalar low, Scalar high", uniform);
  define("normal", "Scalar seed, Scalar mean, Scalar std", normal);
  define("exponential", "Scalar seed, Scalar rate", exponential);
  define("bernoulli", "Scalar seed, Scalar p", bernoulli);
  define("integers", "Scalar seed, Scalar least, Scalar most", integers);
  define("arange", "Scalar start, Scalar step", arange);
  m.def("linspace(int[] size, ScalarType dtype, Scalar start, Scalar end) -> Tensor", everywhere(linspace));
  m.def("checked(Tensor self, float most, str message) -> Tensor", everywhere(checked));
}

}  // namespace tutti
