// This machine's dataset, and the loading of those rows of a batch that a plan reads here.
#pragma once

#include "distributed/wire/messages.h"
#include "runtime/exec/program.h"
#include "tutti/data.h"

namespace tutti {

/// As `use_dataset`.
void set_dataset(Dataset dataset);

/// Empty if there is none.
std::string dataset_identity();

/// These throw `Error` if there is no dataset. The first fills all of a contiguous tensor on the host.
void load_all_rows(const wire::Recipe& recipe, const at::Tensor& rows);

/// A tensor for the program's input `value`, in which only the rows that its devices upload are filled.
at::Tensor load_uploaded_rows(const wire::Recipe& recipe, const Program& program, ValueId value,
                              std::span<const Number> numbers);

/// As `announce_batch`.
void prepare_rows(const wire::Announce& batch);

}  // namespace tutti
