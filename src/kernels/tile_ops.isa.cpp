// Compiled once for each instruction set. The linker keeps one copy of an inline function, and if it chose this
// file's, baseline code would run AVX instructions. So what runs here calls only its own functions and `at::vec`,
// whose namespace is named after the instruction set, and the tables are built at compile time.

#include "kernels/exponential.h"

#include <utility>

#include "kernels/tile_ops.h"

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

using at::vec::Vectorized;

/// The same steps as ATen's kernels, so that both round alike, but for a faster float tanh.
template <Opcode kOpcode, typename T>
[[gnu::always_inline]] inline Vectorized<T> compute(const Vectorized<T>& a, const Vectorized<T>& b,
                                                    const Vectorized<T>& c) {
  using enum Opcode;
  using Vec = Vectorized<T>;
  const Vec zero(T{0});
  const Vec one(T{1});
  if constexpr (kOpcode == kCopy) return a;
  if constexpr (kOpcode == kNeg) return a.neg();
  if constexpr (kOpcode == kAbs) return a.abs();
  if constexpr (kOpcode == kSign) return Vec::blendv(zero, one, zero < a) - Vec::blendv(zero, one, a < zero);
  if constexpr (kOpcode == kSqrt) return a.sqrt();
  if constexpr (kOpcode == kExp) return a.exp();
  if constexpr (kOpcode == kLog) return a.log();
  if constexpr (kOpcode == kTanh) return hyperbolic_tangent(a);
  if constexpr (kOpcode == kSigmoid) return one / (one + a.neg().exp());
  if constexpr (kOpcode == kAdd) return a + b;
  if constexpr (kOpcode == kSub) return a - b;
  if constexpr (kOpcode == kMul) return a * b;
  if constexpr (kOpcode == kDiv) return a / b;
  if constexpr (kOpcode == kMin) return at::vec::minimum(a, b);
  if constexpr (kOpcode == kMax) return at::vec::maximum(a, b);
  if constexpr (kOpcode == kPow) return a.pow(b);
  if constexpr (kOpcode == kMulAdd) return at::vec::fmadd(a, b, c);
  if constexpr (kOpcode == kLerp) {
    // Starts from the nearer end, so that weights 0 and 1 are exact.
    const Vec near_a = c.abs() < Vec(T{0.5});
    return at::vec::fmadd(Vec::blendv(c - one, c, near_a), b - a, Vec::blendv(b, a, near_a));
  }
  if constexpr (kOpcode == kKeepAbove) return Vec::blendv(c, zero, a <= b);
}

enum class Access : uint8_t { kUnused, kUniform, kAdjacent };

template <typename T, Access kAccess>
class Operand {
 public:
  using Vec = Vectorized<T>;

  explicit Operand(const void* data)
      : data_(static_cast<const T*>(data)), uniform_(kAccess == Access::kUniform ? *data_ : T{0}) {}

  Vec load(int64_t index) const { return kAccess == Access::kAdjacent ? Vec::loadu(data_ + index) : uniform_; }

  Vec load(int64_t index, int count) const {
    return kAccess == Access::kAdjacent ? Vec::loadu(data_ + index, count) : uniform_;
  }

 private:
  const T* data_;
  Vec uniform_;
};

/// The tail is a partly filled vector, not scalar code, so a result doesn't depend on where a tile ends.
template <typename T, typename A, typename B, typename C, typename Function>
[[gnu::always_inline]] inline void map(T* out, const A& a, const B& b, const C& c, int64_t count, Function function) {
  constexpr int64_t kLanes = Vectorized<T>::size();
  int64_t i = 0;
#pragma GCC unroll 4
  for (const int64_t whole = count / kLanes * kLanes; i < whole; i += kLanes) {
    function(a.load(i), b.load(i), c.load(i)).store(out + i);
  }
  if (const auto rest = static_cast<int>(count - i); rest > 0) {
    function(a.load(i, rest), b.load(i, rest), c.load(i, rest)).store(out + i, rest);
  }
}

/// ATen's shortcuts for a scalar exponent. They differ from `pow` at zeros and infinities too. False if none applies.
template <typename T, typename Base>
bool power_by_shortcut(T* out, const Base& base, T exponent, int64_t count) {
  using Vec = Vectorized<T>;
  const auto use = [&](auto function) {
    const Operand<T, Access::kUnused> none(nullptr);
    map(out, base, none, none, count, [&](const Vec& x, const Vec&, const Vec&) { return function(x); });
    return true;
  };
  if (exponent == T{1}) return use([](const Vec& x) { return x; });
  if (exponent == T{2}) return use([](const Vec& x) { return x * x; });
  if (exponent == T{3}) return use([](const Vec& x) { return x * x * x; });
  if (exponent == T{0.5}) return use([](const Vec& x) { return x.sqrt(); });
  if (exponent == T{-0.5}) return use([](const Vec& x) { return x.rsqrt(); });
  if (exponent == T{-1}) return use([](const Vec& x) { return x.reciprocal(); });
  if (exponent == T{-2}) return use([](const Vec& x) { return (x * x).reciprocal(); });
  return false;
}

constexpr Access access_of(Opcode opcode, unsigned uniform, int operand) {
  if (operand >= arity(opcode)) return Access::kUnused;
  return ((uniform >> operand) & 1U) != 0 ? Access::kUniform : Access::kAdjacent;
}

template <typename T, Opcode kOpcode, Access kA, Access kB, Access kC>
[[gnu::flatten]] void run(void* out, const void* a, const void* b, const void* c, int64_t count) {
  using Vec = Vectorized<T>;
  const Operand<T, kA> first(a);
  if constexpr (kOpcode == Opcode::kPow && kB == Access::kUniform) {
    if (power_by_shortcut(static_cast<T*>(out), first, *static_cast<const T*>(b), count)) return;
  }
  map(static_cast<T*>(out), first, Operand<T, kB>(b), Operand<T, kC>(c), count,
      [](const Vec& x, const Vec& y, const Vec& z) { return compute<kOpcode>(x, y, z); });
}

template <typename T, Opcode kOpcode, unsigned... kUniform>
consteval std::array<TileOp, 8> make_row(std::integer_sequence<unsigned, kUniform...> /*unused*/) {
  return {&run<T, kOpcode, access_of(kOpcode, kUniform, 0), access_of(kOpcode, kUniform, 1),
               access_of(kOpcode, kUniform, 2)>...};
}

template <typename T, size_t... kOpcode>
consteval TileOps make_table(std::index_sequence<kOpcode...> /*unused*/) {
  return {{make_row<T, static_cast<Opcode>(kOpcode)>(std::make_integer_sequence<unsigned, 8>())...}};
}

}  // namespace

constinit const TileOps kFloatOps = make_table<float>(std::make_index_sequence<kOpcodes>());
constinit const TileOps kDoubleOps = make_table<double>(std::make_index_sequence<kOpcodes>());

}  // namespace tutti::kernels::CPU_CAPABILITY
