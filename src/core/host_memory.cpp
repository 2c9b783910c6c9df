#include "core/host_memory.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <optional>

#include "core/units.h"

namespace weft {
namespace {

// The number after the word `key`, or without one the file's first.
std::optional<int64_t> figure_in(const Path& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) continue;
  int64_t figure = 0;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

// The names of one version of control groups.
struct ControlFiles {
  const char *marker, *mount, *limit, *usage;  // The marker precedes the path in /proc/self/cgroup.
  std::array<const char*, 2> cached_files;     // Part of the usage, which the kernel can drop.
};
constexpr ControlFiles kControlFiles[] = {
    {"0::/", "sys/fs/cgroup", "memory.max", "memory.current", {"active_file", "inactive_file"}},
    {":memory:/",
     "sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}}};

int64_t room_in(const Path& group, const ControlFiles& names) {
  const std::optional<int64_t> limit = figure_in(group / names.limit);
  if (!limit) return INT64_MAX;
  int64_t used = figure_in(group / names.usage).value_or(0);
  for (const char* key : names.cached_files)
    used -= figure_in(group / "memory.stat", key).value_or(0);
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

}  // namespace

int64_t available_host_memory(const Path& root) {
  const std::optional<int64_t> kib = figure_in(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kib ? *kib * kKiB : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (const ControlFiles& names : kControlFiles) {
      const size_t at = line.find(names.marker);
      if (at == std::string::npos) continue;
      Path group = root / names.mount;
      bytes = std::min(bytes, room_in(group, names));
      for (const Path& part : Path(line.substr(at + std::strlen(names.marker))))
        bytes = std::min(bytes, room_in(group /= part, names));
    }
  }
  return bytes;
}

}  // namespace weft
