#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace weft {

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;
constexpr int64_t kGiB = 1024 * kMiB;

inline double in_gib(int64_t bytes) { return static_cast<double>(bytes) / kGiB; }

std::string format_bytes(int64_t bytes);      // "1.4 GiB"
std::string format_count(double count);       // "124M", "52.5k"
std::string format_duration(double seconds);  // "3m 20s"

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace weft
