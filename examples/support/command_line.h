// What the C++ examples need of a command line.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

namespace example {

/// Where the value of each option goes. An `int` takes a whole number above 0.
using OptionTargets = std::map<std::string, std::variant<int*, std::string*>>;

/// A word that is no option is the `device`. Throws `std::runtime_error`.
void parse(const std::vector<std::string>& words, std::string& device, const OptionTargets& options);

/// Answers `--help`, or else calls `run` and prints what that throws. Returns the exit status.
int main_of(void (*run)(const std::vector<std::string>&), const std::vector<std::string>& words, const char* usage);

}  // namespace example
