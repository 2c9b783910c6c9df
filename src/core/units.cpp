#include "core/units.h"

#include <fmt/core.h>

#include <cmath>

namespace weft {

std::string format_bytes(int64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  auto size = static_cast<double>(bytes) / kKiB;
  const char* prefix = "KMGTPE";
  for (; size >= kKiB; ++prefix) size /= kKiB;
  return fmt::format("{:.1f} {}iB", size, *prefix);
}

std::string format_count(double count) {
  for (const char* suffix : {"", "k", "M", "B"}) {
    if (count < 999.5) return fmt::format("{:.3g}{}", count, suffix);
    count /= 1000;
  }
  return fmt::format("{:.1f}T", count);
}

std::string format_duration(double seconds) {
  if (seconds < 9.95) return fmt::format("{:.1f}s", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  if (whole < 86400) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d {}h", whole / 86400, whole / 3600 % 24);
}

}  // namespace weft
