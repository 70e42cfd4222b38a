#include "devices/cache_folder.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

namespace tutti {

std::filesystem::path cache_folder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache == '/') return std::filesystem::path(cache) / "tutti";
  const char* home = std::getenv("HOME");
  return home != nullptr && *home == '/' ? std::filesystem::path(home) / ".cache/tutti" : std::filesystem::path();
}

bool store_in_cache(const std::filesystem::path& path, const std::string& contents) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  const std::filesystem::path temporary = path.string() + "." + std::to_string(getpid());
  std::ofstream file(temporary, std::ios::binary);
  file << contents;
  file.close();
  if (file) std::filesystem::rename(temporary, path, error);
  const bool stored = file && !error;
  std::filesystem::remove(temporary, error);
  return stored;
}

}  // namespace tutti
