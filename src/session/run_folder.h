#pragma once

#include <map>
#include <optional>

#include "core/files.h"
#include "core/json.h"
#include "formats/event_file.h"

namespace weft {

// A run's --out folder, which rank 0 holds: its lock, run.json, the metrics and the samples.
class RunFolder {
 public:
  static constexpr char kCheckpoints[] = "checkpoints";
  static constexpr char kMetrics[] = "metrics.jsonl";
  static constexpr char kEvalSamples[] = "eval-samples.jsonl";
  static constexpr char kRollouts[] = "rollouts.jsonl";
  static constexpr char kSettings[] = "run.json";
  static constexpr char kProfile[] = "profile.json";
  static constexpr char kEvents[] = "tensorboard";

  // Refuses a folder that another run is using, and one with work in it that would be lost.
  RunFolder(const Path& path, bool resume, bool overwrite);
  ~RunFolder();

  // Drops the metrics and samples past `step`. From step 0, it sets an earlier run's record and
  // checkpoints aside; that run's model stays until this one's replaces it.
  void continue_from(int64_t step);
  // Removes what was set aside, once the model has been replaced.
  void remove_replaced() const;
  Json metrics_of(int64_t step) const;
  void write_settings(const Json& settings) { write_json(path_ / kSettings, settings); }
  // From then on, metrics go to TensorBoard too.
  void start_events(int64_t first_step) { events_.emplace(path_ / kEvents, first_step); }
  void append_metrics(const Json& line);
  // To kEvalSamples or kRollouts. The line gets its format's version.
  void append_sample(const std::string& file, Json line);
  void sync();

 private:
  Path path_;
  bool was_new_;
  std::optional<File> lock_, metrics_;
  std::map<std::string, File> samples_;
  std::optional<EventFile> events_;
};

}  // namespace weft
