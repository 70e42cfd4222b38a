#include "png.h"

#include <algorithm>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "crc32.h"

namespace example {
namespace {

using Bytes = std::vector<uint8_t>;

void append(Bytes& out, std::span<const uint8_t> bytes) { std::ranges::copy(bytes, std::back_inserter(out)); }

void append_big_endian(Bytes& out, uint32_t value) {
  for (const unsigned shift : {24, 16, 8, 0}) out.push_back(value >> shift);
}

void append_chunk(Bytes& out, std::string_view kind, const Bytes& body) {
  append_big_endian(out, body.size());
  const size_t start = out.size();
  std::ranges::copy(kind, std::back_inserter(out));
  append(out, body);
  append_big_endian(out, crc32(std::span(out).subspan(start)));
}

uint32_t adler32(std::span<const uint8_t> bytes) {
  constexpr uint32_t kPrime = 65521;
  uint32_t low = 1, high = 0;
  for (const uint8_t byte : bytes) {
    low = (low + byte) % kPrime;
    high = (high + low) % kPrime;
  }
  return high << 16U | low;
}

/// A zlib stream made of stored blocks.
Bytes store(std::span<const uint8_t> bytes) {
  constexpr size_t kLongestBlock = 0xffff;
  Bytes out{0x78, 0x01};
  for (size_t start = 0; start < bytes.size(); start += kLongestBlock) {
    const size_t length = std::min(kLongestBlock, bytes.size() - start);
    out.push_back(start + length == bytes.size() ? 1 : 0);
    for (const size_t field : {length, kLongestBlock - length}) {
      out.push_back(field % 256);
      out.push_back(field / 256);
    }
    append(out, bytes.subspan(start, length));
  }
  append_big_endian(out, adler32(bytes));
  return out;
}

}  // namespace

void write_png(const std::filesystem::path& path, std::span<const uint8_t> pixels, size_t width) {
  Bytes header;
  append_big_endian(header, width);
  append_big_endian(header, pixels.size() / width);
  append(header, Bytes{8, 0, 0, 0, 0});  // 8 bits of grey

  Bytes rows;
  for (size_t start = 0; start < pixels.size(); start += width) {
    rows.push_back(0);  // No filter.
    append(rows, pixels.subspan(start, width));
  }

  Bytes png{0x89, 'P', 'N', 'G', '\r', '\n', 0x1a, '\n'};
  append_chunk(png, "IHDR", header);
  append_chunk(png, "IDAT", store(rows));
  append_chunk(png, "IEND", {});

  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(png.data()), static_cast<std::streamsize>(png.size()));
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

}  // namespace example
