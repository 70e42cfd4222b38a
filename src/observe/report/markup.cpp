#include "observe/report/markup.h"

#include <array>
#include <charconv>
#include <cmath>

namespace tutti {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
constexpr size_t kLongestName = 120;

bool continues(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

/// Of the character that `text` begins with, or 0 if that is not UTF-8.
size_t character_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first < 0x80) return 1;
  const size_t length = first < 0xC2 ? 0 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : first < 0xF5 ? 4 : 0;
  if (length == 0 || length > text.size()) return 0;
  uint32_t code = first & (0x7F >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (!continues(byte)) return 0;
    code = code << 6 | (static_cast<unsigned char>(byte) & 0x3F);
  }
  const bool is_overlong = code < std::array<uint32_t, 3>{0x80, 0x800, 0x10000}[length - 2];
  return is_overlong || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000) ? 0 : length;
}

/// `escape` returns what stands for an ASCII character, or nothing if it stands for itself.
template <typename Escape>
std::string escaped(std::string_view text, Escape escape) {
  std::string result;
  while (!text.empty()) {
    const size_t length = character_length(text);
    const std::string other = length == 0 ? std::string(kReplacement) : length == 1 ? escape(text.front()) : "";
    result += other.empty() ? text.substr(0, length) : other;
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return result;
}

}  // namespace

std::string html_text(std::string_view text) {
  return escaped(text, [](char c) {
    if (c < ' ' || c == '\x7F') return std::string(kReplacement);
    return std::string_view("&<>\"'").find(c) == std::string_view::npos ? "" : "&#" + std::to_string(int{c}) + ";";
  });
}

std::string html_name(std::string_view name) {
  if (name.size() <= kLongestName) return element("code", html_text(name));
  size_t head = kLongestName / 2;
  size_t tail = name.size() - head;
  while (head > 0 && continues(name[head])) --head;
  while (tail < name.size() && continues(name[tail])) ++tail;
  return element("code", html_text(name.substr(0, head)) + "…" + html_text(name.substr(tail)));
}

std::string json_text(std::string_view text) {
  std::string result = "\"";
  result += escaped(text, [](char c) {
    if (c < ' ') return std::string("\\u00") + "01"[c / 16] + "0123456789abcdef"[c % 16];
    return c == '"' || c == '\\' ? std::string{'\\', c} : "";
  });
  return result += '"';
}

std::string fixed(double number, int decimals) {
  std::array<char, 400> text{};
  const double finite = std::isfinite(number) ? number : 0;
  return {text.data(), std::to_chars(text.begin(), text.end(), finite, std::chars_format::fixed, decimals).ptr};
}

std::string percent_text(double part, double whole) { return fixed(whole > 0 ? 100 * part / whole : 0) + "%"; }

std::string count_text(int64_t count, std::string_view noun) {
  std::string text = std::to_string(count);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  if (!noun.empty()) text.append(" ").append(noun).append(count == 1 ? "" : "s");
  return text;
}

std::string element(std::string_view tag, std::string_view html, std::string_view classes) {
  std::string text = "<";
  text += tag;
  if (!classes.empty()) text.append(" class=\"").append(classes).append("\"");
  return text.append(">").append(html).append("</").append(tag).append(">");
}

std::string table_row(std::string_view cell, std::initializer_list<std::string> cells, size_t first_number) {
  std::string row;
  size_t column = 0;
  for (const std::string& html : cells) row += element(cell, html, column++ < first_number ? "" : "n");
  return element("tr", row) + "\n";
}

}  // namespace tutti
