#include "runtime/host.h"

namespace tutti {

Host& host() {
  static Host current;
  return current;
}

}  // namespace tutti
