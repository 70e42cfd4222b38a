// Compiled once for each instruction set, and so under the limits that tile_ops.isa.cpp explains.

#include "kernels/columns.h"

#include "kernels/panel.h"

namespace tutti::kernels::CPU_CAPABILITY {
namespace {

constexpr int64_t kRowsInFloat = 32;

[[gnu::flatten]] void add_columns(const ColumnSums& task) {
  const int64_t columns = task.columns;
  for (int64_t first_row = 0; first_row < task.rows; first_row += kRowsInFloat) {
    const int64_t end = least(first_row + kRowsInFloat, task.rows) * columns;
    for (int64_t column = 0; column < columns; column += kLanes) {
      const int64_t lanes = least(kLanes, columns - column);
      const auto centre_of = [&](const Centred& matrix) {
        return matrix.centre == nullptr ? Vec(0) : load_up_to(matrix.centre + column, lanes);
      };
      const Vec centres[]{centre_of(task.a), centre_of(task.b)};
      Vec sum(0);
      Vec products(0);
      for (int64_t at = first_row * columns + column; at < end; at += columns) {
        const Vec a = load_up_to(task.a.data + at, lanes) - centres[0];
        sum = sum + a;
        products = at::vec::fmadd(a, load_up_to(task.b.data + at, lanes) - centres[1], products);
      }
      alignas(64) float both[2][kLanes];
      sum.store(both[0]);
      products.store(both[1]);
      for (int64_t kind = 0; kind < 2; ++kind) {
        for (int64_t lane = 0; lane < lanes; ++lane) task.sums[kind * columns + column + lane] += both[kind][lane];
      }
    }
  }
}

}  // namespace

constinit const ColumnKernel kAddColumns = add_columns;

}  // namespace tutti::kernels::CPU_CAPABILITY
