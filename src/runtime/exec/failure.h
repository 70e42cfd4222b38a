// Why a run could not compute something.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include "devices/message.h"

namespace tutti {

struct Failure {
  /// Which of tutti's errors it is raised as.
  enum class Kind : uint8_t { kError, kOutOfMemory, kDevice };

  std::string cause;
  Kind kind = Kind::kError;
  /// It only passes on what went wrong in an earlier run.
  bool is_old = false;

  /// `doing failed: what`, of the exception's own kind.
  static Failure of(const std::string& doing, const std::exception& error);
  /// For a launch that gets no plan.
  static Failure of_planning(const std::exception& error);

  [[noreturn]] void raise(const std::string& preface = "") const;
};

using FailureRef = std::shared_ptr<const Failure>;

}  // namespace tutti
