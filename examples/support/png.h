#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace example {

/// Writes rows of `width` grey pixels as an uncompressed PNG. Throws `std::runtime_error` if it cannot.
void write_png(const std::filesystem::path& path, std::span<const uint8_t> pixels, size_t width);

}  // namespace example
