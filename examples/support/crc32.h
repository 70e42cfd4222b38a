#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace example {

/// The checksum of both gzip and PNG.
inline uint32_t crc32(std::span<const uint8_t> bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      uint32_t remainder = byte;
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ (remainder % 2 == 1 ? 0xedb88320U : 0U);
      table[byte] = remainder;
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const uint8_t byte : bytes) crc = kTable[(crc ^ byte) % 256] ^ (crc >> 8);
  return ~crc;
}

}  // namespace example
