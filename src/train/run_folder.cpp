#include "train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "model/model_files.h"
#include "model/peft.h"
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

}  // namespace

RunFolder::RunFolder(const Path& path, bool resume, bool overwrite)
    : path_(path), was_new_(!fs::exists(path)), overwrite_(overwrite) {
  make_folder(path);
  const bool has_checkpoints = Checkpoints::exist_in(path / kCheckpoints);
  if (!overwrite && !has_checkpoints && !fs::exists(path / ".lock")) {  // No run has been here.
    for (const char* file : {kMetrics, kSettings, kProfile}) {
      if (fs::exists(path / file)) refuse_to_replace(path, file, "");
    }
  }
  lock_.emplace(path / ".lock", O_RDWR | O_CREAT);
  // The kernel lets go when the process ends, however it ends. Some file systems have no locks.
  if (flock(lock_->descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("{} is in use by another run. Wait for it, or choose another --out.", path.string());
  }
  if (overwrite || (resume && has_checkpoints)) return;
  if (const std::string file = model_file_in(path); !file.empty())
    refuse_to_replace(path, file, has_checkpoints ? ", or --resume to go on from it" : "");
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

std::string RunFolder::continue_from(int64_t step) {
  if (step == 0) {
    if (!overwrite_ && !model_file_in(path_).empty()) {
      refuse(
          "{} holds a finished model and no whole checkpoint. Pass it as --model with another "
          "--out, or pass --overwrite.",
          path_.string());
    }
    remove_model_files(path_);
    if (Checkpoints::exist_in(path_ / kCheckpoints)) Checkpoints::remove_from(path_ / kCheckpoints);
    fs::remove(path_ / kMetrics);
    fs::remove(path_ / kProfile);
    EventFile::remove_all(path_ / kEvents);
  }
  const Path file = path_ / kMetrics;
  metrics_.emplace(file, O_RDWR | O_CREAT | O_APPEND);
  std::string last;
  size_t kept = 0;
  const MappedFile mapped(*metrics_);
  for (size_t end = 0; (end = mapped.bytes().find('\n', kept)) != std::string::npos;
       kept = end + 1) {
    const std::string_view text = mapped.bytes().substr(kept, end - kept);
    const Json line = Json::parse(text, nullptr, false);
    if (!line.is_object() || line.value("step", Json()) > step) break;
    last = text;
  }
  fs::resize_file(file, kept);
  return last;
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
