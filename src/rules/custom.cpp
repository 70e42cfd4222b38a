#include "rules/custom.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <regex>
#include <set>
#include <sstream>
#include <utility>

#include "tutti/error.h"

namespace tutti {
namespace {

constexpr std::string_view kLeading = "...";

/// A word for each dimension of a tensor.
using Words = std::vector<std::string>;

struct Pattern {
  std::string op;
  std::vector<std::string> arguments;
  std::vector<Words> operands{};
  std::vector<Words> results{};
  /// The words that are never split.
  std::set<std::string> whole{};
  Rule rule{};
};

struct Patterns {
  std::mutex mutex;
  /// The latest first.
  std::list<Pattern> all;
};

Patterns& patterns() {
  // Never destroyed: workers may still be running when statics are.
  static auto* const known = new Patterns;
  return *known;
}

const Pattern* pattern_of(const std::string& op) {
  const std::scoped_lock lock(patterns().mutex);
  const auto found = std::ranges::find(patterns().all, op, &Pattern::op);
  return found == patterns().all.end() ? nullptr : &*found;
}

void describe_by_pattern(RuleBuilder& s) {
  const Pattern& pattern = *pattern_of(s.node().op.name());
  std::map<std::string, Dims> known;
  const auto dims_of = [&](const Words& words) {
    Dims dims;
    for (const std::string& word : words) {
      require(known.contains(word));
      dims = dims + known[word];
    }
    return dims;
  };
  for (size_t i = 0; i < pattern.operands.size(); ++i) {
    const char* name = pattern.arguments[i].c_str();
    const Words& words = pattern.operands[i];
    if (!s.has(name)) continue;
    std::span sizes(s.shape(name));
    require(sizes.size() + 1 >= words.size());
    for (const std::string& word : words) {
      const size_t count = word == kLeading ? sizes.size() + 1 - words.size() : 1;
      require(count <= sizes.size());
      if (!known.contains(word))
        known[word] =
            s.factors(sizes.first(count), pattern.whole.contains(word) ? Splittable::kNever : Splittable::kAny);
      sizes = sizes.subspan(count);
    }
    s.match(name, dims_of(words));
  }
  for (const Words& words : pattern.results) s.result(dims_of(words));
}

class Parser {
 public:
  Parser(Pattern& pattern, std::string_view text) : pattern_(pattern), text_(text) {}

  void run(size_t results) && {
    const size_t arrow = text_.find("->");
    check(arrow != std::string_view::npos, "it has no `->` between the arguments and the results");
    pattern_.operands = tensors_in(text_.substr(0, arrow), pattern_.arguments.size(), "tensor argument");
    pattern_.results = tensors_in(text_.substr(arrow + 2), results, "result");
    std::set<std::string> given;
    for (const Words& words : pattern_.operands) given.insert(words.begin(), words.end());
    for (const Words& words : pattern_.results) {
      for (const std::string& word : words) check(given.contains(word), "no argument has `" + word + "`");
      for (const std::string& word : given) {
        if (std::ranges::count(words, word) == 0 && !summed_.contains(word)) pattern_.whole.insert(word);
      }
    }
  }

 private:
  void check(bool holds, const std::string& fault) const {
    if (holds) return;
    throw Error("\"" + std::string(text_) + "\" is no rule for " + pattern_.op + ": " + fault +
                ". A matmul's rule is \"m k+, k+ n -> m n\".");
  }

  std::vector<Words> tensors_in(std::string_view side, size_t count, const std::string& kind) {
    static const std::regex word_form(R"((\w+|\.\.\.)([+!]?))");
    std::vector<Words> tensors;
    std::istringstream list(std::string(side) + ",");
    for (std::string tensor; std::getline(list, tensor, ',');) {
      Words& words = tensors.emplace_back();
      std::istringstream stream(tensor);
      for (std::string word; stream >> word;) {
        std::smatch parts;
        check(std::regex_match(word, parts, word_form), "`" + word + "` is not a word for a dimension");
        check(std::ranges::count(words, parts[1].str()) == 0, "one tensor has `" + parts[1].str() + "` twice");
        check(parts[1].str() != kLeading || words.empty(), "`...` must come first in a tensor");
        words.push_back(parts[1]);
        if (parts[2].length() > 0) (parts[2] == "+" ? summed_ : pattern_.whole).insert(parts[1]);
      }
    }
    check(tensors.size() == count, "the op has " + std::to_string(count) + " " + kind + (count == 1 ? "" : "s") +
                                       ", and the rule has " + std::to_string(tensors.size()));
    return tensors;
  }

  Pattern& pattern_;
  std::string_view text_;
  std::set<std::string> summed_;
};

}  // namespace

void add_custom_rule(const std::string& op, std::string_view text, const std::vector<std::string>& arguments,
                     size_t results) {
  // Nothing is known of the values that it takes, or of the dtypes that its kernels have.
  Pattern pattern{.op = op,
                  .arguments = arguments,
                  .rule = {.describe = describe_by_pattern, .fallible = true, .wide_sums = WideSums::kRounded}};
  Parser(pattern, text).run(results);
  const std::scoped_lock lock(patterns().mutex);
  patterns().all.push_front(std::move(pattern));
}

const Rule* find_custom_rule(const std::string& op) {
  const Pattern* pattern = pattern_of(op);
  return pattern == nullptr ? nullptr : &pattern->rule;
}

}  // namespace tutti
