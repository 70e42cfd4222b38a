// A small gzip reader (RFC 1951 and 1952), so that the example builds without zlib's headers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace example {

bool is_gzip(std::span<const uint8_t> file);

/// The contents of a gzip file. Throws `std::runtime_error` with a message that begins "truncated" or "corrupt".
std::vector<uint8_t> gunzip(std::span<const uint8_t> file);

}  // namespace example
