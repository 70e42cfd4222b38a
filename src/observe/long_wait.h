// Tells the user, on the standard error stream, what a long wait is for.
#pragma once

#include <string_view>

#include "tutti/export.h"

namespace tutti {

/// A wait lasts as long as its object. Nothing is printed unless it is long. Any thread may make one, under any lock.
class TUTTI_API LongWait {
 public:
  /// `what` is like `compiling kernels`.
  explicit LongWait(std::string_view what);
  ~LongWait();
  LongWait(const LongWait&) = delete;
  LongWait& operator=(const LongWait&) = delete;
};

}  // namespace tutti
