// Checks in host code. A handler turns the exception into an XLA error.
#pragma once

#include <sstream>
#include <stdexcept>

namespace jq {

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace jq
