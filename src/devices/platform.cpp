#include "devices/platform.h"

#include <dlfcn.h>
#include <sys/sysinfo.h>

namespace tutti {

std::string folder_of(const void* symbol) {
  Dl_info info{};
  const std::string path = dladdr(symbol, &info) != 0 ? info.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1);
}

int64_t host_memory() {
  struct sysinfo info{};
  if (sysinfo(&info) != 0) return int64_t{1} << 50;
  return static_cast<int64_t>((info.totalram + info.totalswap) * info.mem_unit);
}

}  // namespace tutti
