#include "kernels/gather.h"

#include <algorithm>
#include <cstring>

namespace tutti::kernels {
namespace {

/// A shorter row doesn't pay for a call to a vector loop.
constexpr int64_t kLongRow = 16;

template <typename T>
void copy_strided(T* out, int64_t out_stride, const T* in, int64_t in_stride, int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) out[i * out_stride] = in[i * in_stride];
}

/// Packs `rows` rows of `columns` elements.
template <typename T>
void copy_rows(const TileOps& ops, T* out, const T* in, int64_t rows, int64_t row_stride, int64_t columns,
               int64_t column_stride) {
  if (columns >= kLongRow && (column_stride == 0 || column_stride == 1)) {
    const TileOp op = column_stride == 0 ? ops.fill() : ops.copy();
    for (int64_t row = 0; row < rows; ++row) op(out + row * columns, in + row * row_stride, nullptr, nullptr, columns);
  } else if (rows > columns) {  // the longer loop goes inside
    for (int64_t i = 0; i < columns; ++i) copy_strided(out + i, columns, in + i * column_stride, row_stride, rows);
  } else {
    for (int64_t i = 0; i < rows; ++i) copy_strided(out + i * columns, 1, in + i * row_stride, column_stride, columns);
  }
}

}  // namespace

DimOrder memory_order(const Loop& loop) {
  DimOrder order;
  for (auto dim = static_cast<int>(loop.shape.size()) - 1; dim >= 0; --dim) {
    if (loop.shape[dim] > 1) order.push_back(dim);
  }
  const int64_t* const strides = loop.outputs.front().strides;
  std::sort(order.begin(), order.end(), [&](int a, int b) { return strides[a] < strides[b]; });
  return order;
}

Walk::Walk(const Loop& loop, const DimOrder& order, const Array& input) : data_(input.data) {
  int64_t elements = 1;
  for (const int dim : order) {
    const int64_t size = loop.shape[dim];
    const int64_t stride = input.strides[dim];
    if (!dims_.empty() && stride == dims_.back().size * dims_.back().stride) {
      dims_.back().size *= size;
    } else {
      dims_.push_back({size, stride});
    }
    elements *= size;
    if (stride != 0) period_ = elements;
  }
}

/// The offset of the `index`th element of the dimensions from `first_dim` outwards.
int64_t Walk::offset_of(int64_t index, size_t first_dim) const {
  int64_t offset = 0;
  for (size_t dim = first_dim; dim < dims_.size() && index > 0; ++dim) {
    offset += index % dims_[dim].size * dims_[dim].stride;
    index /= dims_[dim].size;
  }
  return offset;
}

/// Each round takes as many whole rows as the two innermost dimensions reach, or else a part of one row.
template <typename T>
void Walk::copy(const TileOps& ops, int64_t start, int64_t count, T* out) const {
  const Dim inner = dims_[0];
  const Dim outer = dims_.size() > 1 ? dims_[1] : Dim{1, 0};
  int64_t row = start / inner.size;
  int64_t column = start % inner.size;
  while (count > 0) {
    const int64_t columns = std::min(count, inner.size - column);
    const int64_t rows = columns < inner.size ? 1 : std::min(count / columns, outer.size - row % outer.size);
    const T* const in = static_cast<const T*>(data_) + offset_of(row, 1) + column * inner.stride;
    copy_rows(ops, out, in, rows, outer.stride, columns, inner.stride);
    out += rows * columns;
    count -= rows * columns;
    row += rows;
    column = 0;
  }
}

template <typename T>
const T* Walk::gather(const TileOps& ops, int64_t start, int64_t count, T* buffer) const {
  if (dims_[0].stride == 1 && start % dims_[0].size + count <= dims_[0].size) {
    return static_cast<const T*>(data_) + offset_of(start, 0);
  }
  // A short pattern, such as a value for each of three channels, is read once and then doubled.
  copy(ops, start, std::min(count, period_), buffer);
  for (int64_t done = period_; done < count; done *= 2) {
    std::memcpy(buffer + done, buffer, std::min(done, count - done) * sizeof(T));
  }
  return buffer;
}

template const float* Walk::gather(const TileOps&, int64_t, int64_t, float*) const;
template const double* Walk::gather(const TileOps&, int64_t, int64_t, double*) const;

}  // namespace tutti::kernels
