#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace example {

/// Grey images, one after the other, row by row.
struct Images {
  int64_t count = 0;
  int64_t height = 0;
  int64_t width = 0;
  std::vector<uint8_t> pixels;
};

/// The training images of the MNIST-format data set in `folder`. There are at least two.
/// Throws `std::runtime_error` with the file's name and what is wrong with it.
Images read_mnist(const std::filesystem::path& folder);

}  // namespace example
