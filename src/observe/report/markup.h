// Text for HTML and JSON. Users' names may hold anything, and the locale must not change a number.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace tutti {

/// Safe between tags and in a quoted attribute. Control characters and bytes that are not UTF-8 become U+FFFD.
std::string html_text(std::string_view text);

/// A user's name as an element, without its middle if it is very long.
std::string html_name(std::string_view name);

/// In quotes.
std::string json_text(std::string_view text);

std::string fixed(double number, int decimals = 0);

/// `12%`
std::string percent_text(double part, double whole);

/// `1 step`, `12,000 steps`
std::string count_text(int64_t count, std::string_view noun = "");

/// `<tag class="classes">html</tag>`
std::string element(std::string_view tag, std::string_view html, std::string_view classes = "");

/// A table's row, of `th` or `td` cells. Those from `first_number` on are aligned as numbers.
std::string table_row(std::string_view cell, std::initializer_list<std::string> cells, size_t first_number = 1);

}  // namespace tutti
