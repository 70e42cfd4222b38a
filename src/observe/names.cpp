#include "observe/names.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <vector>

namespace tutti {
namespace {

constexpr size_t kMostInFull = 8;
constexpr size_t kMostGroups = 12;

/// Names that differ only in one number: `head`, a number, then `tail`. With no numbers, `head` is the name.
struct Group {
  std::string head;
  std::string tail{};
  std::set<unsigned> numbers{};
};

/// Splits the name at its first part that is a number.
Group group_of(const std::string& name) {
  for (size_t begin = 0; begin < name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    unsigned number = 0;
    std::from_chars(name.data() + begin, name.data() + end, number);
    if (name.compare(begin, end - begin, std::to_string(number)) == 0) {
      return {name.substr(0, begin), name.substr(end), {number}};
    }
    begin = end + 1;
  }
  return {name};
}

std::string group_text(const Group& group) {
  std::string runs;
  for (auto at = group.numbers.begin(); at != group.numbers.end();) {
    const unsigned first = *at;
    unsigned last = first;
    for (++at; at != group.numbers.end() && *at == last + 1; ++at) ++last;
    if (!runs.empty()) runs += ',';
    runs += std::to_string(first);
    if (last != first) runs.append("-").append(std::to_string(last));
  }
  return group.head + (group.numbers.size() > 1 ? '{' + runs + '}' : runs) + group.tail;
}

/// Each name, as the outermost module around it that holds none of `others`.
std::vector<std::string> whole_modules(std::span<const std::string> chosen, std::span<const std::string> others) {
  std::set<std::string_view> mixed;
  for (const std::string& name : others) {
    for (std::string_view layer = layer_of(name); !layer.empty(); layer = layer_of(layer)) mixed.insert(layer);
  }
  std::vector<std::string> modules;
  std::set<std::string> seen;
  for (const std::string& name : chosen) {
    std::string widest = name;
    for (auto layer = layer_of(name); !layer.empty() && !mixed.contains(layer); layer = layer_of(layer)) {
      widest = std::string(layer) + ".*";
    }
    if (seen.insert(widest).second) modules.push_back(widest);
  }
  return modules;
}

std::vector<std::string> shortened(std::span<const std::string> chosen, std::span<const std::string> others) {
  std::vector<Group> groups;
  for (const std::string& name : whole_modules(chosen, others)) {
    const Group group = group_of(name);
    const auto same = std::ranges::find_if(
        groups, [&](const Group& known) { return known.head == group.head && known.tail == group.tail; });
    if (same == groups.end()) {
      groups.push_back(group);
    } else {
      same->numbers.insert(group.numbers.begin(), group.numbers.end());
    }
  }
  std::vector<std::string> texts(groups.size());
  std::ranges::transform(groups, texts.begin(), group_text);
  return texts;
}

}  // namespace

std::string_view layer_of(std::string_view parameter) {
  const size_t dot = parameter.rfind('.');
  return parameter.substr(0, dot == std::string_view::npos ? 0 : dot);
}

std::string describe_layer(std::string_view layer) {
  return layer.empty() ? "the model" : "layer '" + std::string(layer) + "'";
}

std::string list_names(std::span<const std::string> chosen, std::span<const std::string> others) {
  const auto items =
      chosen.size() > kMostInFull ? shortened(chosen, others) : std::vector(chosen.begin(), chosen.end());
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), kMostGroups); ++i) text.append(i > 0 ? ", " : "").append(items[i]);
  if (items.size() > kMostGroups) text += " and " + std::to_string(items.size() - kMostGroups) + " more";
  return text;
}

}  // namespace tutti
