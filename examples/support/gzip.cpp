#include "gzip.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "crc32.h"

namespace example {
namespace {

void require(bool condition, const char* fault) {
  if (!condition) throw std::runtime_error(std::string("corrupt: its gzip stream has ") + fault);
}

/// Reads a stream from the lowest bit of each byte up.
class Bits {
 public:
  explicit Bits(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  uint32_t take(unsigned count) {
    if (position_ + count > 8 * bytes_.size()) throw std::runtime_error("truncated: its gzip stream ends early");
    uint32_t value = 0;
    for (unsigned i = 0; i < count; ++i, ++position_)
      value |= ((uint32_t{bytes_[position_ / 8]} >> position_ % 8) & 1U) << i;
    return value;
  }
  void skip_bytes(size_t count) { position_ += 8 * count; }
  void align() { position_ = (position_ + 7) / 8 * 8; }
  /// Some writers pad a file with zeros.
  bool only_zeros_left() const {
    return std::ranges::all_of(bytes_.subspan(position_ / 8), [](uint8_t byte) { return byte == 0; });
  }

 private:
  std::span<const uint8_t> bytes_;
  size_t position_ = 0;
};

/// A canonical Huffman code: the words of one length are consecutive numbers, in the order of their symbols.
class Code {
 public:
  /// `lengths[s]` is the length of the word for symbol `s`, or 0 if it has none.
  explicit Code(std::span<const uint8_t> lengths) {
    for (uint32_t symbol = 0; symbol < lengths.size(); ++symbol) symbols_[lengths[symbol]].push_back(symbol);
  }

  uint32_t decode(Bits& bits) const {
    size_t rank = 0;  // Of the bits so far, among the words and prefixes of their length.
    for (size_t length = 1; length < symbols_.size(); ++length) {
      rank = 2 * rank + bits.take(1);
      if (rank < symbols_[length].size()) return symbols_[length][rank];
      rank -= symbols_[length].size();
    }
    throw std::runtime_error("corrupt: its gzip stream has an unknown code word");
  }

 private:
  std::array<std::vector<uint32_t>, 16> symbols_;
};

struct Codes {
  Code literals;
  Code distances;
};

Codes fixed_codes() {
  std::vector<uint8_t> literals(288, 8);
  std::fill(literals.begin() + 144, literals.begin() + 256, 9);
  std::fill(literals.begin() + 256, literals.begin() + 280, 7);
  return {Code(literals), Code(std::vector<uint8_t>(30, 5))};
}

/// The codes that a block brings along. Their lengths are themselves run-length and Huffman coded.
Codes read_codes(Bits& bits) {
  const size_t literals = bits.take(5) + 257;
  const size_t distances = bits.take(5) + 1;
  const size_t listed = bits.take(4) + 4;
  constexpr std::array kOrder{16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
  std::array<uint8_t, kOrder.size()> length_lengths{};
  for (size_t i = 0; i < listed; ++i) length_lengths[kOrder[i]] = bits.take(3);
  const Code length_code(length_lengths);

  std::vector<uint8_t> lengths;
  while (lengths.size() < literals + distances) {
    const uint32_t symbol = length_code.decode(bits);
    if (symbol < 16) {
      lengths.push_back(symbol);
    } else if (symbol == 16) {
      require(!lengths.empty(), "a repeat of nothing");
      lengths.insert(lengths.end(), 3 + bits.take(2), lengths.back());
    } else {
      lengths.insert(lengths.end(), symbol == 17 ? 3 + bits.take(3) : 11 + bits.take(7), 0);
    }
  }
  require(lengths.size() == literals + distances, "too many code lengths");
  return {Code(std::span(lengths).first(literals)), Code(std::span(lengths).subspan(literals))};
}

/// Lengths and distances share a scheme: each group of symbols takes one more extra bit than the group before.
size_t read_offset(Bits& bits, uint32_t symbol, uint32_t group) {
  if (symbol < group) return symbol;
  const unsigned extra = symbol / group - 1;
  return ((group + symbol % group) << extra) + bits.take(extra);
}

void inflate_coded(Bits& bits, const Codes& codes, std::vector<uint8_t>& out) {
  constexpr uint32_t kEndOfBlock = 256, kLongestMatch = 285;
  for (uint32_t symbol = codes.literals.decode(bits); symbol != kEndOfBlock; symbol = codes.literals.decode(bits)) {
    if (symbol < kEndOfBlock) {
      out.push_back(symbol);
      continue;
    }
    const size_t length = symbol == kLongestMatch ? 258 : 3 + read_offset(bits, symbol - kEndOfBlock - 1, 4);
    const size_t distance = 1 + read_offset(bits, codes.distances.decode(bits), 2);
    require(distance <= out.size(), "a match before its start");
    // Byte by byte, because a match may overlap its own output.
    for (size_t i = 0; i < length; ++i) out.push_back(out[out.size() - distance]);
  }
}

void inflate_stored(Bits& bits, std::vector<uint8_t>& out) {
  bits.align();
  const uint32_t length = bits.take(16);
  require(length + bits.take(16) == 0xffff, "a bad block length");
  for (uint32_t i = 0; i < length; ++i) out.push_back(bits.take(8));
}

void inflate(Bits& bits, std::vector<uint8_t>& out) {
  for (bool last = false; !last;) {
    last = bits.take(1) == 1;
    const uint32_t kind = bits.take(2);
    require(kind != 3, "an unknown kind of block");
    if (kind == 0) {
      inflate_stored(bits, out);
    } else {
      inflate_coded(bits, kind == 1 ? fixed_codes() : read_codes(bits), out);
    }
  }
  bits.align();
}

void skip_header(Bits& bits) {
  constexpr uint32_t kChecksum = 2, kExtra = 4, kName = 8, kComment = 16;
  require(bits.take(24) == 0x088b1f, "a bad header");
  const uint32_t flags = bits.take(8);
  bits.skip_bytes(6);
  if (flags & kExtra) bits.skip_bytes(bits.take(16));
  for (const uint32_t text : {kName, kComment}) {
    while ((flags & text) && bits.take(8) != 0) {
    }
  }
  if (flags & kChecksum) bits.skip_bytes(2);
}

}  // namespace

bool is_gzip(std::span<const uint8_t> file) { return file.size() >= 2 && file[0] == 0x1f && file[1] == 0x8b; }

std::vector<uint8_t> gunzip(std::span<const uint8_t> file) {
  Bits bits(file);
  std::vector<uint8_t> out;
  // Parallel compressors write several members, one after the other.
  do {
    const size_t start = out.size();
    skip_header(bits);
    inflate(bits, out);
    require(bits.take(32) == crc32(std::span(out).subspan(start)), "a wrong checksum");
    require(bits.take(32) == static_cast<uint32_t>(out.size() - start), "a wrong length");
  } while (!bits.only_zeros_left());
  return out;
}

}  // namespace example
