#pragma once

#include <filesystem>
#include <string>

namespace tutti {

/// Throws `Error`, which calls the text a `what`.
void write_file(const std::filesystem::path& path, const std::string& text, const std::string& what);

}  // namespace tutti
