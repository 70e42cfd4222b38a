// A chain of elementwise arithmetic as data. Rules write formulas, the planner joins them, a kernel runs them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tutti {

/// One operation on the operands a, b and c. NaN, infinities and signed zeros behave as in ATen's CPU kernels.
enum class Opcode : uint8_t {
  kCopy,       // a
  kNeg,        // -a
  kAbs,        // |a|
  kSign,       // (0 < a) - (a < 0)
  kSqrt,       // sqrt(a)
  kExp,        // e^a
  kLog,        // ln(a)
  kTanh,       // tanh(a)
  kSigmoid,    // 1 / (1 + e^-a)
  kAdd,        // a + b
  kSub,        // a - b
  kMul,        // a * b
  kDiv,        // a / b
  kMin,        // the smaller; NaN if either is
  kMax,        // the larger; NaN if either is
  kPow,        // a^b
  kMulAdd,     // a * b + c
  kLerp,       // a + c * (b - a), as at::lerp computes it
  kKeepAbove,  // a <= b ? 0 : c

  // The rest occur only in a `Loop`.
  kWhere,       // a ? b : c
  kEqual,       // a == b
  kLess,        // a < b
  kLessEqual,   // a <= b
  kShiftRight,  // a >> b, unsigned
  kMulHigh,     // the upper 64 bits of a * b, unsigned
  kBits32,      // word b of the random stream whose seed is a; see kernels/random.h
  kBits64,      // the same for its 64-bit words
  kNormal,      // the same for its standard normals
  kCast,        // a, rounded to the term's dtype
  kFloor,       // floor(a)
  kRsqrt,       // 1 / sqrt(a)
  kExpm1,       // e^a - 1
  kLog1p,       // ln(1 + a)
  kErf,         // erf(a)
  kSin,         // sin(a)
  kCos,         // cos(a)
  kSum,         // the sum of a over some of the loop's dimensions
  kLargest,     // the largest a over them; NaN if any is
  kLoad,        // an element of a tensor
  kIndex,       // the position that a load would read, as an integer
  kNumber,      // one of the launch's numbers
  kArgument,    // a constant that depends on sizes, and so is no part of a kernel's text
  kLiteral,     // any other constant
};

/// How many opcodes a `Formula` may use.
constexpr size_t kOpcodes = static_cast<size_t>(Opcode::kKeepAbove) + 1;

/// How many operands `opcode` takes.
constexpr int arity(Opcode opcode) {
  if (opcode < Opcode::kEqual) return opcode < Opcode::kAdd ? 1 : opcode < Opcode::kMulAdd ? 2 : 3;
  return opcode < Opcode::kCast ? 2 : opcode < Opcode::kLoad ? 1 : 0;
}

/// Operands are numbered: first the formula's inputs, then the results of its terms, in order.
struct Term {
  Opcode opcode = Opcode::kCopy;
  std::array<int, 3> operands{};
  bool operator==(const Term&) const = default;
};

struct Formula {
  int inputs = 0;
  std::vector<Term> terms;
  /// The operand numbers of the terms whose results are stored. No term is listed twice.
  std::vector<int> outputs;
  bool operator==(const Formula&) const = default;
};

}  // namespace tutti
