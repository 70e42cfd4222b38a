// Predicts the sizes in a plan from the sizes that were recorded.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ir/type.h"

namespace tutti {

/// Each *wanted* size is taken to be a constant times a product of powers of *known* sizes, as a shard's shape or a
/// stride is. The powers follow from how the sizes differ between samples: if a length goes from 33 to 34, whatever
/// grows by 34/33 is proportional to it.
///
/// Samples may agree by chance, as when a batch doubles together with the length. So the model predicts only for known
/// sizes that keep every such relation, and a chance can make it decline but not err. It cannot tell a sum from a
/// product, though: its user must know that no wanted size is one.
class SizeModel {
 public:
  /// The places that have had equal sizes in every sample share a column.
  using Column = uint32_t;
  /// For each column. None if it is not explained, or comes to no whole number above 1.
  using Prediction = std::vector<std::optional<int64_t>>;

  /// All samples have as many sizes of each kind.
  void add(std::span<const int64_t> known, std::span<const int64_t> wanted);

  Column column_of(size_t wanted) const { return columns_of_[known_ + wanted]; }
  bool is_constant(Column column) const { return columns_[column].is_constant; }
  bool explains(Column column) const { return columns_[column].powers.has_value(); }
  bool are_proportional(Column a, Column b) const;
  /// Its size in the first sample.
  int64_t first(Column column) const { return columns_[column].sizes.front(); }

  /// None if the known sizes break a relation that all samples had.
  std::optional<Prediction> predict(std::span<const int64_t> known) const;

 private:
  struct History {
    /// One for each sample.
    Ints sizes{};
    bool is_constant = true;
    /// Of each of `free_`.
    std::optional<std::vector<long double>> powers{};
  };

  void fit();

  size_t known_ = 0;
  /// For the known sizes, and then for the wanted ones.
  std::vector<Column> columns_of_;
  std::vector<History> columns_;
  /// The known sizes that no others explain.
  std::vector<size_t> free_;
};

}  // namespace tutti
