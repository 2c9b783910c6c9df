#pragma once

// What one client may ask of the server. docs/serving.md lists these.

#include <chrono>

#include "core/units.h"

namespace weft::serve {

constexpr int64_t kMostHeadBytes = 16 * kKiB;  // Of the request line and the headers together.
constexpr int64_t kMostBodyBytes = 8 * kMiB;

// A Json finds keys by a linear search, so these bound the time that parsing takes.
constexpr int64_t kMostKeys = 1024;  // Of one object.
constexpr int64_t kMostValues = 1 << 20;
constexpr int64_t kMostNesting = 64;

constexpr int64_t kMostSamples = 128;           // `n`.
constexpr int64_t kMostChoices = 1024;          // Prompts × n.
constexpr int64_t kMostPromptTokens = 1 << 22;  // Of all the choices, beyond one whole context.
constexpr int64_t kMostStops = 32, kMostStopBytes = 256;
constexpr int64_t kMostTools = 256;
constexpr int64_t kMostAlternatives = 20;
constexpr int64_t kMostLogprobs = 1 << 22;  // Of one response, with the alternatives.

constexpr std::chrono::seconds kIdleTimeout{75};   // Longer than most clients and proxies wait.
constexpr std::chrono::seconds kReadTimeout{30};   // For a whole request to arrive.
constexpr std::chrono::seconds kWriteTimeout{30};  // For a client to make room for more.

}  // namespace weft::serve
