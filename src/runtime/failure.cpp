#include "runtime/failure.h"

#include <c10/util/Exception.h>

#include <string_view>

#include "tutti/error.h"

namespace tutti {

std::string message_of(const std::exception& error) {
  constexpr std::string_view kPrefix = "tutti: ";
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string what = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  return what.substr(what.starts_with(kPrefix) ? kPrefix.size() : 0);
}

Failure Failure::of(const std::string& doing, const std::exception& error) {
  Failure failure{doing + " failed: " + message_of(error)};
  if (dynamic_cast<const OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    failure.kind = Kind::kOutOfMemory;
  }
  if (dynamic_cast<const DeviceError*>(&error) != nullptr) failure.kind = Kind::kDevice;
  return failure;
}

void Failure::raise(const std::string& preface) const {
  if (kind == Kind::kOutOfMemory) throw OutOfMemoryError(preface + cause);
  if (kind == Kind::kDevice) throw DeviceError(preface + cause);
  throw Error(preface + cause);
}

}  // namespace tutti
