#include "config/config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "tutti/error.h"

namespace tutti {
namespace {

/// Deadlines count nanoseconds in 64 bits, which a much longer timeout would overflow.
constexpr double kMaxTimeoutSeconds = 1e9;

/// Whether a space between these words could part two numbers. One between thousands, as in "8 000 000", cannot.
bool parts_two_numbers(std::string_view before, std::string_view after) {
  constexpr std::string_view kDigits = "0123456789.";
  const std::string_view left = before.substr(before.find_last_not_of(kDigits) + 1);
  const std::string_view right = after.substr(0, after.find_first_not_of(kDigits));
  if (left.empty() || right.empty()) return false;
  return left.size() > 3 || left.find('.') != std::string_view::npos || right.substr(0, right.find('.')).size() != 3;
}

/// A setting as the user gave it.
struct Given {
  std::string name;
  std::string text;

  /// The text in lower case, without spaces. Throws if that would make one number of two.
  std::string value() const {
    std::string result;
    std::istringstream words(text);
    for (std::string word, last; words >> word; last = word) {
      if (parts_two_numbers(last, word)) {
        throw Error(name + "=\"" + text +
                    "\" is ambiguous: a space between digits could be within one number or between two. Write a number "
                    "without spaces, and put commas between the entries of a list.");
      }
      for (const char c : word) result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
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

std::vector<std::string> entries_of(const std::string& list) {
  std::vector<std::string> entries;
  for (size_t start = 0; start <= list.size(); start += entries.back().size() + 1) {
    entries.push_back(list.substr(start, list.find(',', start) - start));
  }
  return entries;
}

/// Removes the first `mark` and what follows it from `text`, and returns what followed.
std::optional<std::string> cut_at(std::string& text, char mark) {
  const size_t at = text.find(mark);
  if (at == std::string::npos) return std::nullopt;
  std::string rest = text.substr(at + 1);
  text.erase(at);
  return rest;
}

/// -1 unless the text is the index of a device.
int parse_index(const std::string& text) {
  const int index = parse_number<int>(text).value_or(-1);
  return index < kMaxDevices ? index : -1;
}

std::vector<DeviceSpec> parse_devices(const Given& given) {
  const std::string accepted = "a comma list such as cuda:0,cuda:1 or 2xcuda or 4xcpu or 4xsim, with 1 to " +
                               std::to_string(kMaxDevices) + " devices in all";
  constexpr std::array kKinds{DeviceKind::kCpu, DeviceKind::kCuda, DeviceKind::kSim};
  std::vector<DeviceSpec> devices;
  for (std::string entry : entries_of(given.value())) {
    int count = 1;
    if (const auto rest = cut_at(entry, 'x')) {
      count = parse_number<int>(entry).value_or(0);
      entry = *rest;
    }
    const auto index = cut_at(entry, ':');
    const auto* kind = std::ranges::find_if(kKinds, [&](DeviceKind each) { return name_of(each) == entry; });
    if (kind == kKinds.end() || count < 1 || (index && parse_index(*index) < 0)) given.refuse("is not valid", accepted);
    if (count > kMaxDevices - std::ssize(devices)) given.refuse("asks for too many devices", accepted);
    for (int i = 0; i < count; ++i) {
      DeviceSpec spec{*kind, index && *kind != DeviceKind::kCpu ? parse_index(*index) : 0};
      while (!index && *kind != DeviceKind::kCpu && std::ranges::count(devices, spec) > 0) ++spec.index;
      devices.push_back(spec);
    }
  }
  return devices;
}

/// None unless it is a size, which may be 0.
std::optional<int64_t> parse_size(const std::string& text) {
  constexpr auto kUnits = std::to_array<std::pair<std::string_view, double>>({{"kib", 0x1p10},
                                                                              {"mib", 0x1p20},
                                                                              {"gib", 0x1p30},
                                                                              {"tib", 0x1p40},
                                                                              {"kb", 1e3},
                                                                              {"mb", 1e6},
                                                                              {"gb", 1e9},
                                                                              {"tb", 1e12},
                                                                              {"b", 1},
                                                                              {"", 1}});
  const auto* unit = std::ranges::find_if(kUnits, [&](const auto& each) { return text.ends_with(each.first); });
  const double bytes =
      parse_number<double>(text.substr(0, text.size() - unit->first.size())).value_or(-1) * unit->second;
  if (bytes == 0 || (bytes >= 1 && bytes <= 0x1p56)) return static_cast<int64_t>(bytes);
  return std::nullopt;
}

std::optional<int64_t> parse_host_memory(const Given& given) {
  const std::optional<int64_t> cap = parse_size(given.value());
  if (!cap && given.value() != "auto")
    given.refuse("is not valid", "a size such as 48GiB or 1.5TB; 0, which offloads nothing; or auto");
  return cap;
}

std::vector<int64_t> parse_memory(const Given& given) {
  std::vector<int64_t> caps;
  if (given.value() == "auto") return caps;
  const std::string accepted =
      "a size such as 11GiB, 500MB or a number of bytes; one for each device, in a comma list; or auto";
  const std::vector<std::string> entries = entries_of(given.value());
  for (const std::string& entry : entries) {
    // No device has under a thousand bytes.
    if (entries.size() > 1 && entry.size() <= 3 && parse_number<unsigned>(entry)) {
      given.refuse("is ambiguous: a comma separates the devices' caps, so " + entry +
                       " would be that many bytes. Write a decimal point as in 1.5GB, no commas between thousands, and "
                       "a unit after each cap",
                   accepted);
    }
    caps.push_back(parse_size(entry).value_or(0));
    if (caps.back() == 0) given.refuse("is not valid", accepted);
  }
  return caps;
}

std::vector<SimFault> parse_faults(const Given& given) {
  constexpr auto kKinds = std::to_array<std::string_view>({"zeros", "partial", "stall"});
  std::vector<SimFault> faults;
  for (std::string entry : entries_of(given.value())) {
    const int64_t after = parse_number<int64_t>(cut_at(entry, '@').value_or("0")).value_or(-1);
    const int to = parse_index(cut_at(entry, '>').value_or(""));
    const int from = parse_index(cut_at(entry, ':').value_or(""));
    const auto* kind = std::ranges::find(kKinds, entry);
    if (kind == kKinds.end() || from < 0 || to < 0 || from == to || after < 0) {
      given.refuse("is not valid",
                   "a comma list such as zeros:1>0 or partial:0>1 or stall:1>0, with @N to begin after N graphs");
    }
    faults.push_back({static_cast<SimFault::Kind>(kind - kKinds.begin()), from, to, after});
  }
  return faults;
}

Assumed parse_assumed(const Given& given) {
  constexpr auto kNames = std::to_array<std::string_view>({"cpu", "h100", "a100", "rtx4090", "t4"});
  const auto* name = std::ranges::find(kNames, given.value());
  if (name == kNames.end()) given.refuse("is not valid", "h100, a100, rtx4090, t4 or cpu");
  return static_cast<Assumed>(name - kNames.begin());
}

/// Several machines may have more devices than one.
constexpr int kLongestAxis = 1024;
constexpr const char* kStrategies =
    "auto, single, data, pipeline, tensor, or a mesh such as pipeline=2,data=2,tensor=2";

DeviceMesh parse_mesh(const Given& given) {
  DeviceMesh mesh;
  std::map<std::string, int*> axes{
      {"pipeline", &mesh.pipeline}, {"data", &mesh.data}, {"tensor", &mesh.tensor}, {"sequence", &mesh.sequence}};
  for (std::string name : entries_of(given.value())) {
    const int length = parse_number<int>(cut_at(name, '=').value_or("")).value_or(0);
    const auto axis = axes.extract(name);
    if (axis.empty() || length < 1 || length > kLongestAxis) given.refuse("is not valid", kStrategies);
    *axis.mapped() = length;
  }
  if (mesh.tensor > 1 && mesh.sequence > 1) given.refuse("has both a tensor and a sequence axis", "only one of them");
  return mesh;
}

void parse_strategy(const Given& given, Config& config) {
  using enum Strategy;
  for (const Strategy strategy : {kAuto, kSingle, kData, kPipeline, kTensor}) {
    config.strategy = strategy;
    if (given.value() == name_of(strategy)) return;
  }
  const DeviceMesh& mesh = config.mesh.emplace(parse_mesh(given));
  config.strategy = mesh.tensor > 1 ? kTensor : mesh.pipeline > 1 ? kPipeline : kData;
}

Kernels parse_kernels(const Given& given) {
  constexpr auto kNames = std::to_array<std::string_view>({"auto", "stock", "unchecked"});
  const auto* name = std::ranges::find(kNames, given.value());
  if (name == kNames.end()) given.refuse("is not valid", "auto, stock or unchecked");
  return static_cast<Kernels>(name - kNames.begin());
}

bool parse_switch(const Given& given) {
  if (given.value() != "on" && given.value() != "off") given.refuse("is not valid", "on or off");
  return given.value() == "on";
}

double parse_timeout(const Given& given) {
  const double seconds = parse_number<double>(given.value()).value_or(0);
  if (seconds > 0 && seconds <= kMaxTimeoutSeconds) return seconds;
  given.refuse("is not valid", "a number of seconds above 0 and up to 1e9");
}

int parse_debug(const Given& given) {
  const int level = parse_number<int>(given.value()).value_or(-1);
  if (level >= 0 && level <= 3) return level;
  given.refuse("is not valid", "0 (off), 1 (each new plan), 2 (each launch too) or 3 (each stage of planning too)");
}

}  // namespace

std::string_view name_of(Strategy strategy) {
  return std::array{"auto", "single", "data", "pipeline", "tensor"}[static_cast<size_t>(strategy)];
}

std::string_view name_of(DeviceKind kind) { return std::array{"cpu", "cuda", "sim"}[static_cast<size_t>(kind)]; }

void DeviceMesh::check_size(int devices) const {
  const int size = pipeline * data * tensor * sequence;
  if (size == devices) return;
  throw Error("the setting strategy (TUTTI_STRATEGY) is a mesh of " + std::to_string(size) +
              " devices, for a pool of " + std::to_string(devices) +
              ". The lengths of its axes must multiply to that.");
}

std::vector<int64_t> Config::caps(size_t count) const {
  if (memory.size() <= 1) return std::vector<int64_t>(count, memory.empty() ? 0 : memory.front());
  if (memory.size() == count) return memory;
  throw Error("the setting memory (TUTTI_MEMORY) lists " + std::to_string(memory.size()) + " caps for a pool of " +
              std::to_string(count) + ". It accepts one for all devices, or one for each.");
}

Assumed assumed_named(const std::string& name) { return parse_assumed({"the hardware", name}); }

Config completed(Config own, const std::optional<std::string>& devices, const std::optional<std::string>& memory) {
  const Config given = resolve(
      {.devices = own.devices.empty() ? devices : std::nullopt, .memory = own.memory.empty() ? memory : std::nullopt});
  if (own.devices.empty()) own.devices = given.devices;
  if (own.memory.empty()) own.memory = given.memory;
  return own;
}

Config resolve(const Settings& settings) {
  Config config;
  config.given_devices = settings.devices;
  config.given_memory = settings.memory;
  if (const auto given = given_as("devices", settings.devices, "TUTTI_DEVICES")) {
    config.devices = parse_devices(*given);
  }
  if (const auto given = given_as("strategy", settings.strategy, "TUTTI_STRATEGY")) {
    parse_strategy(*given, config);
  }
  if (const auto given = given_as("timeout", text_of(settings.timeout), "TUTTI_TIMEOUT")) {
    config.timeout_seconds = parse_timeout(*given);
  }
  if (const auto given = given_as("memory", settings.memory, "TUTTI_MEMORY")) config.memory = parse_memory(*given);
  if (const auto given = given_as("host_memory", settings.host_memory, "TUTTI_HOST_MEMORY"))
    config.host_memory = parse_host_memory(*given);
  if (!config.devices.empty()) config.caps(config.devices.size());
  if (const auto given = from_variable("TUTTI_ASSUME")) config.assumed = parse_assumed(*given);
  if (const auto given = from_variable("TUTTI_SIM_FAULT")) config.sim_faults = parse_faults(*given);
  if (const auto given = from_variable("TUTTI_LINKS")) {
    config.direct_links = given->value() == "auto";
    if (!config.direct_links && given->value() != "host") given->refuse("is not valid", "auto or host");
  }
  if (const auto given = from_variable("TUTTI_KERNELS")) config.kernels = parse_kernels(*given);
  if (const auto given = from_variable("TUTTI_GRAPHS")) config.graphs = parse_switch(*given);
  if (const auto given = from_variable("TUTTI_TUNE")) config.tunes = parse_switch(*given);
  if (const auto given = from_variable("TUTTI_DEBUG")) config.debug = parse_debug(*given);
  if (const auto given = from_variable("TUTTI_PROGRESS")) parse_switch(*given);
  return config;
}

bool shows_progress() {
  const auto given = from_variable("TUTTI_PROGRESS");
  return !given || given->value() != "off";
}

Settings merged(Settings base, const Settings& changes) {
  if (changes.devices) base.devices = changes.devices;
  if (changes.strategy) base.strategy = changes.strategy;
  if (changes.timeout) base.timeout = changes.timeout;
  if (changes.memory) base.memory = changes.memory;
  if (changes.host_memory) base.host_memory = changes.host_memory;
  return base;
}

}  // namespace tutti
