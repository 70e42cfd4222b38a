#include "runtime/exec/failure.h"

#include <c10/util/Exception.h>

#include "tutti/error.h"

namespace tutti {

Failure Failure::of(const std::string& doing, const std::exception& error) {
  Failure failure{doing + " failed: " + message_of(error)};
  if (dynamic_cast<const OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    failure.kind = Kind::kOutOfMemory;
  }
  if (dynamic_cast<const DeviceError*>(&error) != nullptr) failure.kind = Kind::kDevice;
  return failure;
}

Failure Failure::of_planning(const std::exception& error) {
  const bool has_no_room = dynamic_cast<const OutOfMemoryError*>(&error) != nullptr;
  return has_no_room ? Failure{message_of(error), Kind::kOutOfMemory} : of("planning", error);
}

void Failure::raise(const std::string& preface) const {
  if (kind == Kind::kOutOfMemory) throw OutOfMemoryError(preface + cause);
  if (kind == Kind::kDevice) throw DeviceError(preface + cause);
  throw Error(preface + cause);
}

}  // namespace tutti
