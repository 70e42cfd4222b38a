// The vector loops, one for each opcode.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "ir/formula.h"
#include "kernels/elementwise.h"

namespace tutti::kernels {

/// Computes `count` results. An operand is `count` adjacent values, or a single one if it is uniform.
/// `out` may be one of the former. Operands beyond the opcode's arity are ignored.
using TileOp = void (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

/// The loops for one element type and instruction set.
struct TileOps {
  /// By opcode, then by which operands are uniform: bit 0 for a, bit 1 for b, bit 2 for c.
  std::array<std::array<TileOp, 8>, kOpcodes> table;

  TileOp find(Opcode opcode, unsigned uniform) const { return table[static_cast<size_t>(opcode)][uniform]; }
  TileOp copy() const { return find(Opcode::kCopy, 0); }
  TileOp fill() const { return find(Opcode::kCopy, 1); }
};

/// The loops of `isa`, or of the processor's widest if that is narrower.
const TileOps& tile_ops(Isa isa, bool is_double);

TUTTI_FOR_EACH_ISA(TileOps, kFloatOps)
TUTTI_FOR_EACH_ISA(TileOps, kDoubleOps)

}  // namespace tutti::kernels
