// A formula bound to the arrays of one loop: where each value lives, and the steps that compute one tile.
#pragma once

#include <c10/util/SmallVector.h>

#include <array>
#include <cstdint>

#include "ir/formula.h"
#include "kernels/elementwise.h"
#include "kernels/gather.h"
#include "kernels/tile_ops.h"

namespace tutti::kernels {

/// Longer formulas work too, but allocate.
inline constexpr unsigned kUsualValues = 192;

/// Where a value's tile is.
struct Place {
  enum class Kind : uint8_t {
    kUniform,   // the one element at `data`
    kStream,    // in the array at `data`, which lies as the outputs do
    kRegister,  // in the tile buffer `index`
  };
  Kind kind = Kind::kUniform;
  int index = 0;
  void* data = nullptr;
};

/// Computes the value `result` from the values `operands`. With no `op`, gathers it by the walk `operands[0]`.
struct Step {
  TileOp op = nullptr;
  int result = 0;
  std::array<int, 3> operands{};
};

/// Making one computes the terms that have only uniform operands. Several threads may then run it at once.
struct Program {
  Program(const Formula& formula, const Loop& loop, const TileOps& ops);
  Program(const Program&) = delete;  // `places` points into `uniforms`
  Program& operator=(const Program&) = delete;

  /// By value: the formula's operands, then the outputs that are stored by a step of their own.
  c10::SmallVector<Place, kUsualValues> places;
  c10::SmallVector<Step, kUsualValues> steps;
  c10::SmallVector<Walk, 16> walks;
  /// By term: room for a uniform result of either type.
  c10::SmallVector<std::array<std::byte, sizeof(double)>, kUsualValues> uniforms;
  int registers = 0;
  /// The first steps gather short patterns, such as a value for each channel, into registers that stay theirs. All of
  /// them repeat after `period` elements, so in tiles of a multiple of that they need run only once.
  int pattern_steps = 0;
  int64_t period = 1;
};

}  // namespace tutti::kernels
