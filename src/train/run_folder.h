#pragma once

#include <optional>

#include "core/files.h"
#include "core/json.h"

namespace weft {

// A run's --out folder, held by its first rank: the lock, and metrics.jsonl.
class RunFolder {
 public:
  static constexpr char kCheckpoints[] = "checkpoints";
  static constexpr char kMetrics[] = "metrics.jsonl";

  // Refuses a folder that another run is using, and one with work in it that would be lost.
  RunFolder(const Path& path, bool resume, bool overwrite);
  ~RunFolder();

  // Drops whatever lies past `step`; from step 0, that is all an earlier run left. Returns the
  // metrics line of `step`, or "".
  std::string continue_from(int64_t step);
  void append_metrics(const Json& line);
  void sync_metrics() { metrics_->sync(); }

 private:
  Path path_;
  bool was_new_, overwrite_;
  std::optional<File> lock_, metrics_;
};

}  // namespace weft
