#include "runtime/host.h"

#include <c10/util/Exception.h>

namespace tutti {

void warn_through_c10(const std::string& message) { TORCH_WARN("tutti: ", message); }

Host& host() {
  static Host current;
  return current;
}

}  // namespace tutti
