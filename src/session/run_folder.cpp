#include "session/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/publish.h"
#include "pretrained/model_writer.h"
#include "pretrained/peft.h"
#include "train/checkpoints.h"

namespace weft {

namespace fs = std::filesystem;

namespace {

[[noreturn]] void refuse_to_replace(const Path& folder, std::string_view file,
                                    std::string_view more) {
  const bool whole = fs::exists(folder / kWeightsFile) || fs::exists(folder / kWeightsIndexFile) ||
                     fs::exists(folder / kAdapterWeightsFile);
  refuse(
      "{} already holds {}, which this run would replace. Choose another --out, or pass "
      "--overwrite{}.",
      folder.string(), whole ? "a finished model" : file, more);
}

Path replaced(const Path& file) { return file.string() + ".replaced"; }

// The bytes of the complete lines of `metrics` up to and including `step`, and the last such line.
std::pair<size_t, Json> read_up_to(std::string_view metrics, int64_t step) {
  Json last = Json::object();
  size_t bytes = 0;
  for (size_t end = 0; (end = metrics.find('\n', bytes)) != std::string::npos; bytes = end + 1) {
    Json line = Json::parse(metrics.substr(bytes, end - bytes), nullptr, false);
    if (!line.is_object() || line.value("step", Json()) > step) break;
    last = std::move(line);
  }
  return {bytes, last};
}

}  // namespace

RunFolder::RunFolder(const Path& path, bool resume, bool overwrite)
    : path_(path), was_new_(!fs::exists(path)) {
  make_folder(path);
  const bool has_checkpoints = Checkpoints::exist_in(path / kCheckpoints);
  if (!overwrite && !has_checkpoints && !fs::exists(path / ".lock")) {  // No run has been here.
    for (const char* file : {kMetrics, kSettings, kProfile, kEvalSamples, kRollouts}) {
      if (fs::exists(path / file)) refuse_to_replace(path, file, "");
    }
  }
  lock_.emplace(path / ".lock", O_RDWR | O_CREAT);
  // The kernel releases the lock when the process ends, however it ends. Some file systems have no
  // locks.
  if (flock(lock_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("{} is in use by another run. Wait for it, or choose another --out.", path.string());
  }
  finish_publishing(path);
  if (overwrite || (resume && has_checkpoints)) return;
  if (const std::vector<Path> files = model_files_in(path); !files.empty())
    refuse_to_replace(path, files[0].string(),
                      has_checkpoints ? ", or --resume to go on from it" : "");
  if (has_checkpoints) {
    refuse(
        "{} holds an unfinished run. Pass --resume to go on with it, or --overwrite to start "
        "again.",
        path.string());
  }
}

RunFolder::~RunFolder() {
  if (!was_new_ || metrics_) return;
  std::error_code ignored;  // A run that was refused leaves nothing behind.
  fs::remove(lock_->path(), ignored);
  fs::remove(path_, ignored);
}

void RunFolder::continue_from(int64_t step) {
  if (step == 0) {
    const bool has_result =
        !model_files_in(path_).empty() || Checkpoints::exist_in(path_ / kCheckpoints);
    Checkpoints::set_aside_all(path_ / kCheckpoints);
    for (const char* name : {kMetrics, kSettings, kEvalSamples, kRollouts}) {
      const Path file = path_ / name;
      // A file that was set aside earlier describes the model that is still there, so it stays.
      if (has_result && fs::exists(file) && !fs::exists(replaced(file)))
        fs::rename(file, replaced(file));
      fs::remove(file);
    }
    fs::remove(path_ / kProfile);
    EventFile::remove_all(path_ / kEvents);
  }
  metrics_.emplace(path_ / kMetrics, O_RDWR | O_CREAT | O_APPEND);
  for (const Path& file : {path_ / kMetrics, path_ / kEvalSamples, path_ / kRollouts}) {
    if (fs::exists(file)) fs::resize_file(file, read_up_to(MappedFile(file).bytes(), step).first);
  }
}

void RunFolder::remove_replaced() const {
  for (const char* name : {kMetrics, kSettings, kEvalSamples, kRollouts})
    fs::remove(replaced(path_ / name));
}

Json RunFolder::metrics_of(int64_t step) const {
  return read_up_to(MappedFile(path_ / kMetrics).bytes(), step).second;
}

void RunFolder::append_sample(const std::string& file, Json line) {
  constexpr int kVersion = 1;
  line["version"] = kVersion;
  samples_.try_emplace(file, path_ / file, O_WRONLY | O_CREAT | O_APPEND)
      .first->second.write(to_json_line(line) + "\n");
}

void RunFolder::sync() {
  metrics_->sync();
  for (auto& [name, file] : samples_) file.sync();
}

void RunFolder::append_metrics(const Json& line) {
  metrics_->write(to_json_line(line) + "\n");
  if (!events_) return;
  EventFile::Scalars scalars;
  for (const auto& [name, value] : line.items()) {
    if (!value.is_number() || name == "step" || name == "version") continue;
    scalars.emplace_back(name.starts_with("eval_") ? "eval/" + name.substr(5) : "train/" + name,
                         value);
  }
  events_->add(line["step"], scalars);
}

}  // namespace weft
