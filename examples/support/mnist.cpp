#include "mnist.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <utility>

namespace example {
namespace {

constexpr std::array<uint8_t, 4> kMagic{0, 0, 8, 3};
constexpr size_t kHeaderBytes = 16;

std::filesystem::path find_file(const std::filesystem::path& folder) {
  for (const char* name : {"train-images-idx3-ubyte", "train-images-idx3-ubyte.gz", "train-images.idx3-ubyte",
                           "train-images.idx3-ubyte.gz"}) {
    if (std::filesystem::is_regular_file(folder / name)) return folder / name;
  }
  throw std::runtime_error("found no train-images-idx3-ubyte or train-images-idx3-ubyte.gz in " + folder.string());
}

std::vector<uint8_t> read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("not readable");
  return {std::istreambuf_iterator<char>(file), {}};
}

int64_t big_endian(const uint8_t* bytes) {
  int64_t value = 0;
  for (int i = 0; i < 4; ++i) value = 256 * value + bytes[i];
  return value;
}

Images parse(std::vector<uint8_t> bytes) {
  if (bytes.size() > 1 && bytes[0] == 0x1f && bytes[1] == 0x8b)
    throw std::runtime_error("packed. Unpack it with gunzip.");
  if (!std::equal(kMagic.begin(), kMagic.begin() + std::min(kMagic.size(), bytes.size()), bytes.begin())) {
    throw std::runtime_error("not an MNIST image file: those begin with the bytes 00 00 08 03");
  }
  if (bytes.size() < kHeaderBytes) throw std::runtime_error("truncated: it ends inside its header");
  const int64_t count = big_endian(&bytes[4]), height = big_endian(&bytes[8]), width = big_endian(&bytes[12]);
  bytes.erase(bytes.begin(), bytes.begin() + kHeaderBytes);

  const std::string contents =
      std::to_string(count) + " images of " + std::to_string(width) + "x" + std::to_string(height);
  if (count < 2 || height == 0 || width == 0) throw std::runtime_error("too small to train on: " + contents);
  // In floating point, because a damaged header's product can overflow any integer.
  const double missing = static_cast<double>(count) * height * width - bytes.size();
  if (missing != 0) {
    throw std::runtime_error((missing > 0 ? "truncated: " : "too long: ") + std::to_string(bytes.size()) +
                             " bytes for " + contents);
  }
  return {count, height, width, std::move(bytes)};
}

}  // namespace

Images read_mnist(const std::filesystem::path& folder) {
  const std::filesystem::path path = find_file(folder);
  try {
    return parse(read_file(path));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(path.string() + " is " + error.what());
  }
}

}  // namespace example
