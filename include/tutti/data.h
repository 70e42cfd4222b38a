// Data that each machine of a pool loads for itself. Rank 0 sends only indices and seeds:
//
//   tutti::use_dataset(dataset);  // on every machine, before the pool starts or `serve` is called
//   const at::Tensor images = tutti::load_batch({indices, seed}, 0, {3, 224, 224}, at::kFloat);
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tutti/error.h"
#include "tutti/export.h"

namespace at {
class Tensor;
}  // namespace at

namespace tutti {

/// Some samples of the dataset.
struct Samples {
  std::vector<int64_t> indices{};
  /// For the first one's random augmentation. Each further sample has the next seed.
  int64_t seed = 0;
};

/// A sample is a few tensors, its *fields*, each of one shape and dtype in all samples. The functions are called on
/// tutti's threads, and must not use the pool. A sample must follow from its index and its seed alone.
struct Dataset {
  /// What it is, in a few words. A pool starts only if every machine has what rank 0 has.
  std::string identity;
  /// Writes one field of each sample into a row of `rows`, which is on the host. What it throws fails the step.
  std::function<void(const Samples& samples, int field, const at::Tensor& rows)> load;
  /// May be empty. It is told what this machine will most likely be asked for next, and must not wait for that.
  std::function<void(const Samples& samples)> prepare{};
};

/// Throws `Error` if this process has another already.
TUTTI_API void use_dataset(Dataset dataset);

/// On rank 0: one field of a batch, on `tutti::device()`. On several machines, each loads the rows that its own devices
/// need, when a step first reads them.
TUTTI_API at::Tensor load_batch(const Samples& batch, int field, c10::IntArrayRef sample_shape, c10::ScalarType dtype);

/// On rank 0: has each machine `prepare` those rows of a coming batch that it needed of the last one.
TUTTI_API void announce_batch(const Samples& batch);

}  // namespace tutti
