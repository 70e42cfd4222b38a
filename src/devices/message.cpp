#include "devices/message.h"

#include <c10/util/Exception.h>

#include <string_view>

namespace tutti {

std::string message_of(const std::exception& error) {
  constexpr std::string_view kPrefix = "tutti: ";
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string what = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  return what.substr(what.starts_with(kPrefix) ? kPrefix.size() : 0);
}

}  // namespace tutti
