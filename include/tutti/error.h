#pragma once

#include <stdexcept>
#include <string>

#include "tutti/export.h"

namespace tutti {

/// Whatever tutti itself refuses or fails to do. A mistake in an op's arguments throws PyTorch's own error instead.
class TUTTI_API Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message) : std::runtime_error("tutti: " + message) {}
};

/// A device had no room for a tensor.
class TUTTI_API OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// A device is missing, has failed, or has stopped making progress.
class TUTTI_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace tutti
