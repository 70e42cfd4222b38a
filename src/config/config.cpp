#include "config/config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string>

#include "tutti/error.h"

namespace tutti {
namespace {

/// Deadlines count nanoseconds in 64 bits, which a much longer timeout would overflow.
constexpr double kMaxTimeoutSeconds = 1e9;

/// A setting as the user gave it.
struct Given {
  std::string name;
  std::string text;

  /// The text in lower case, without spaces.
  std::string value() const {
    std::string result;
    for (const char c : text) {
      if (c == ' ' || (c >= '\t' && c <= '\r')) continue;
      result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    }
    return result;
  }

  [[noreturn]] void refuse(const std::string& problem, const std::string& accepted) const {
    throw Error(name + "=\"" + text + "\" " + problem + ". It accepts " + accepted + ".");
  }
};

std::optional<Given> from_variable(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  Given given{variable, text};
  if (given.value().empty()) return std::nullopt;
  return given;
}

std::optional<Given> given_as(const char* argument, const std::optional<std::string>& text, const char* variable) {
  if (text) return Given{std::string("the setting ") + argument, *text};
  return from_variable(variable);
}

/// The shortest text that parses back to `number`.
std::optional<std::string> text_of(std::optional<double> number) {
  if (!number) return std::nullopt;
  std::array<char, 32> text{};
  return std::string(text.data(), std::to_chars(text.data(), text.data() + text.size(), *number).ptr);
}

/// Unlike `strtod`, this ignores the locale.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::vector<DeviceSpec> parse_devices(const Given& given) {
  const std::string accepted =
      "a comma list of cpu or Nxcpu, such as 4xcpu, with 1 to " + std::to_string(kMaxDevices) + " devices in all";
  const std::string list = given.value();
  std::vector<DeviceSpec> devices;
  for (size_t start = 0; start <= list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    std::string kind = list.substr(start, end - start);
    start = end + 1;

    int count = 1;
    if (const size_t times = kind.find('x'); times != std::string::npos) {
      count = parse_number<int>(kind.substr(0, times)).value_or(0);
      kind.erase(0, times + 1);
    }
    if (kind == "sim" || kind == "cuda" || kind.starts_with("cuda:")) {
      given.refuse("asks for " + kind + ", which is not supported yet", accepted);
    }
    if (kind != "cpu" || count < 1) given.refuse("is not valid", accepted);
    if (count > kMaxDevices - std::ssize(devices)) given.refuse("asks for too many devices", accepted);
    devices.insert(devices.end(), count, DeviceSpec{DeviceKind::kCpu});
  }
  return devices;
}

Strategy parse_strategy(const Given& given) {
  const std::string value = given.value();
  for (const Strategy strategy : {Strategy::kAuto, Strategy::kSingle, Strategy::kData}) {
    if (value == name_of(strategy)) return strategy;
  }
  given.refuse(value == "pipeline" || value == "tensor" ? "is not supported yet" : "is not valid",
               "auto, single or data");
}

double parse_timeout(const Given& given) {
  const double seconds = parse_number<double>(given.value()).value_or(0);
  if (seconds > 0 && seconds <= kMaxTimeoutSeconds) return seconds;
  given.refuse("is not valid", "a number of seconds above 0 and up to 1e9");
}

int parse_debug(const Given& given) {
  const int level = parse_number<int>(given.value()).value_or(-1);
  if (level >= 0 && level <= 2) return level;
  given.refuse("is not valid", "0 (off), 1 (each new plan) or 2 (each launch too)");
}

}  // namespace

std::string_view name_of(Strategy strategy) {
  switch (strategy) {
    case Strategy::kAuto:
      return "auto";
    case Strategy::kSingle:
      return "single";
    case Strategy::kData:
      return "data";
  }
  return "unknown";
}

Config resolve(const Settings& settings) {
  Config config;
  if (const auto given = given_as("devices", settings.devices, "TUTTI_DEVICES")) {
    config.devices = parse_devices(*given);
  }
  if (const auto given = given_as("strategy", settings.strategy, "TUTTI_STRATEGY")) {
    config.strategy = parse_strategy(*given);
  }
  if (const auto given = given_as("timeout", text_of(settings.timeout), "TUTTI_TIMEOUT")) {
    config.timeout_seconds = parse_timeout(*given);
  }
  if (const auto given = from_variable("TUTTI_DEBUG")) config.debug = parse_debug(*given);
  return config;
}

Settings merged(Settings base, const Settings& changes) {
  if (changes.devices) base.devices = changes.devices;
  if (changes.strategy) base.strategy = changes.strategy;
  if (changes.timeout) base.timeout = changes.timeout;
  return base;
}

}  // namespace tutti
