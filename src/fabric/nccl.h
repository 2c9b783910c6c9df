#pragma once

// What NCCL's network and tuner interfaces share. NCCL installs no headers for them.

#include <atomic>
#include <string>

#include "core/error.h"

#define WEFT_PLUGIN extern "C" __attribute__((visibility("default")))

namespace weft::nccl {

constexpr const char* kPluginName = "weft";

enum class Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kInternalError = 3,
  kInvalidArgument = 4,
  kRemoteError = 6,
};

enum class LogLevel : int { kWarn = 2, kInfo = 3 };
// The subsystems of NCCL_DEBUG_SUBSYS.
constexpr unsigned long kLogInit = 0x1, kLogNet = 0x10, kLogTuning = 0x40, kLogAll = ~0UL;
using Logger = void (*)(LogLevel, unsigned long topics, const char* file, int line,
                        const char* format, ...);

// Each plugin has its own, which its init sets.
inline std::atomic<Logger> logger;

inline void log(LogLevel level, unsigned long topics, const char* text) noexcept {
  if (const Logger to = logger) to(level, topics, kPluginName, 0, "weft: %s", text);
}
inline void inform(unsigned long topics, const std::string& text) {
  log(LogLevel::kInfo, topics, text.c_str());
}
inline void warn(const std::string& text) { log(LogLevel::kWarn, kLogAll, text.c_str()); }

// The peer is unreachable, or has closed the connection.
class RemoteError : public Error {
 public:
  using Error::Error;
};

// `guarded<f>` is f as NCCL calls it: whatever it throws becomes a warning and a result.
template <auto kFunction, class... Arguments>
Result guarded(Arguments... arguments) noexcept {
  const auto report = [](const char* what, Result result) {
    log(LogLevel::kWarn, kLogAll, what);
    return result;
  };
  try {
    kFunction(arguments...);
    return Result::kSuccess;
  } catch (const RemoteError& error) {
    return report(error.what(), Result::kRemoteError);
  } catch (const InputError& error) {
    return report(error.what(), Result::kInvalidArgument);
  } catch (const std::exception& error) {
    return report(error.what(), Result::kSystemError);
  } catch (...) {
    return report("an unknown exception", Result::kInternalError);
  }
}

}  // namespace weft::nccl
