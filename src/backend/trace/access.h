// Reads and writes through any view of a storage. Views are only metadata, so this is where they become nodes.
#pragma once

#include <ATen/core/TensorBase.h>

#include "backend/trace/recorder.h"

namespace tutti {

/// The tensor's elements, as a value whose type is `type_of(tensor)`.
ValueRef read(Recording& recording, const at::TensorBase& tensor);

/// Gives the tensor's elements those of `value`, which broadcasts and converts to them.
void write(Recording& recording, const at::TensorBase& tensor, ValueRef value, bool computed = true);

/// Keeps the tensor's storage on one device of the pool from now on, or with `kUnpinned` lets it go anywhere.
void pin(Recording& recording, const at::TensorBase& tensor, int device);

/// A dense value with `number` in every element.
ValueRef constant(Recording& recording, Type type, const Number& number);

/// Whether writing the tensor leaves nothing of what its storage held.
bool fills_storage(const at::TensorBase& tensor);

}  // namespace tutti
