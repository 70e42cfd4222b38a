#include "command_line.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <stdexcept>

namespace example {
namespace {

int parse_count(const std::string& option, const std::string& text) {
  int count = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, count).ptr != end || count < 1) {
    throw std::runtime_error(option + " takes a whole number above 0");
  }
  return count;
}

}  // namespace

void parse(const std::vector<std::string>& words, std::string& device, const OptionTargets& options) {
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (!word.starts_with('-')) {
      device = word;
      continue;
    }
    const auto option = options.find(word);
    if (option == options.end()) throw std::runtime_error("unknown option " + word + ". --help lists them.");
    if (++i == words.size()) throw std::runtime_error(word + " needs a value");
    if (int* const* count = std::get_if<int*>(&option->second)) {
      **count = parse_count(word, words[i]);
    } else {
      *std::get<std::string*>(option->second) = words[i];
    }
  }
}

int main_of(void (*run)(const std::vector<std::string>&), const std::vector<std::string>& words, const char* usage) {
  if (std::ranges::count(words, "--help") + std::ranges::count(words, "-h") > 0) {
    std::puts(usage);
    return 0;
  }
  try {
    run(words);
    return 0;
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what_without_backtrace());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
  }
  return 1;
}

}  // namespace example
