#pragma once

#include <exception>
#include <string>

namespace tutti {

/// An exception's message, without a backtrace or tutti's prefix.
std::string message_of(const std::exception& error);

}  // namespace tutti
