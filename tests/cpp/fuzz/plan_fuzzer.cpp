// libFuzzer's entry points for the decoder and the checks that follow it. `make fuzz` builds and runs it.
#include <filesystem>
#include <fstream>

#include "distributed/wire/samples.h"

// NOLINTBEGIN(readability-identifier-naming)

/// Puts real commands into the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  const std::filesystem::path corpus = (*arguments)[*count - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int index = 0;
  for (const std::string& command : tutti::wire::sample_commands())
    std::ofstream(corpus / ("seed-" + std::to_string(index++)), std::ios::binary) << command;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tutti::wire::fate_of({reinterpret_cast<const char*>(data), size});
  return 0;
}

// NOLINTEND(readability-identifier-naming)
