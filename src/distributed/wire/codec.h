// Messages as bytes.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "distributed/wire/messages.h"

namespace tutti::wire {

/// No message is longer. A node of a plan takes about a hundred bytes.
inline constexpr size_t kMostBytes = size_t{1} << 30;

/// For commands, their replies and heartbeats, and for comparing parts of plans. Throws `Error` if it would be too
/// long.
template <typename Message>
std::string encode(const Message& message);

/// Takes any bytes, and throws `Error` unless they are one whole message. Its time and memory are in proportion to
/// their length. It checks only the form: `validate.h` says whether the content is safe to act on.
template <typename Message>
Message decode(std::string_view bytes);

}  // namespace tutti::wire
