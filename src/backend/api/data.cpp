// The public functions for data that each machine loads.
#include "tutti/data.h"

#include <ATen/EmptyTensor.h>

#include "backend/device/context.h"
#include "backend/ops/transfer.h"
#include "distributed/transport/workers.h"
#include "runtime/data.h"
#include "runtime/tensors.h"

namespace tutti {

void use_dataset(Dataset dataset) { set_dataset(std::move(dataset)); }

at::Tensor load_batch(const Samples& batch, int field, c10::IntArrayRef sample_shape, c10::ScalarType dtype) {
  if (dataset_identity().empty()) throw Error("there is no dataset to load a batch from. Call use_dataset first.");
  Shape shape{std::ssize(batch.indices)};
  shape.insert(shape.end(), sample_shape.begin(), sample_shape.end());
  const at::Tensor rows = at::detail::empty_cpu(shape, dtype);
  at::Tensor result = blank(rows.sizes(), rows.strides(), dtype);
  wire::Recipe recipe{batch.indices, batch.seed, field};
  if (Context::get().pool()->hardware().workers() != nullptr && rows.numel() > 0) {
    give_contents(result, DistributedBuffer::to_be_loaded(rows, std::move(recipe)));
  } else {
    load_all_rows(recipe, rows);
    copy_tensor(result, rows);
  }
  return result;
}

void announce_batch(const Samples& batch) {
  const wire::Announce command{{batch.indices, batch.seed}};
  Workers* const workers = Context::get().pool()->hardware().workers();
  for (int rank = 1; workers != nullptr && rank < workers->process_group().size(); ++rank) workers->tell(rank, command);
  prepare_rows(command);
}

}  // namespace tutti
