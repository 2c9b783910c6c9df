#include "session/completions_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

constexpr int kCompletionsVersion = 1;
constexpr char kOtherOut[] = "another --out, or --overwrite to start again";

File open_locked(const Path& path) {
  if (std::filesystem::exists(path) && !std::filesystem::is_regular_file(path))
    refuse("--out {} is not a regular file. Name one, such as replies.jsonl.", path.string());
  File file(path, O_RDWR | O_CREAT | O_APPEND);
  // Some file systems have no locks.
  if (flock(file.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    refuse("{} is in use by another run. Wait for it, or choose another --out.", path.string());
  return file;
}

}  // namespace

CompletionsFile::CompletionsFile(const Path& path, bool overwrite, bool has_lists)
    : was_new_(!std::filesystem::exists(path)),
      has_lists_(has_lists),
      file_(open_locked(path)),
      note_path_(path.parent_path() / ("." + path.filename().string() + ".weft")) {
  if (overwrite || was_new_) return;
  if (std::filesystem::exists(note_path_)) read_note();
  if (!settings_ && file_.size() > 0) {
    refuse("{} exists, and nothing shows that weft generate wrote it. Give {}.", path.string(),
           kOtherOut);
  }
}

CompletionsFile::~CompletionsFile() {
  std::error_code ignored;  // A run that was refused leaves nothing behind.
  if (was_new_ && !has_begun_) std::filesystem::remove(file_.path(), ignored);
}

void CompletionsFile::read_note() try {
  const Json note = read_json_object(note_path_);
  if (note.at("version").get<int>() > kCompletionsVersion)
    refuse("{} was begun by a newer weft. Use that, or give {}.", file_.path().string(), kOtherOut);
  settings_ = note.at("settings").get<Description>();
  start_.clock = note.at("clock");
  if (!note.at("seed").is_null()) start_.seed = note.at("seed").get<uint64_t>();
} catch (const Json::exception&) {
  refuse("{} is damaged, so {} can't be resumed. Give {}.", note_path_.string(),
         file_.path().string(), kOtherOut);
}

// The file is emptied before its note changes, so no kill leaves a note beside another run's lines.
int64_t CompletionsFile::begin(const Description& settings, const Start& start,
                               const PromptSet& prompts) {
  if (settings_ && file_.size() > 0) {
    require_same(settings);
    has_begun_ = true;
    return keep_whole_lines(prompts);
  }
  std::filesystem::resize_file(file_.path(), 0);
  file_.sync();
  write_json(note_path_, {{"version", kCompletionsVersion},
                          {"settings", settings},
                          {"seed", start.seed ? Json(*start.seed) : Json()},
                          {"clock", start.clock}});
  has_begun_ = true;
  return 0;
}

void CompletionsFile::require_same(const Description& settings) const {
  Description changed;
  std::ranges::set_symmetric_difference(settings, settings_.value_or(Description()),
                                        std::inserter(changed, changed.end()));
  // The seed comes and goes with the options that turn sampling on, which are then the cause.
  if (changed.size() > 1) changed.erase("--seed");
  if (changed.empty()) return;
  refuse("{} holds the replies of another run: {} changed. Give what that run had, {}.",
         file_.path().string(), changed.begin()->first, kOtherOut);
}

// Each line must begin as this run would write it, so a file that was put in its place is left
// alone.
int64_t CompletionsFile::keep_whole_lines(const PromptSet& prompts) {
  std::ifstream lines(file_.path(), std::ios::binary);
  const std::string key = to_json_line(completion_key()) + ":";
  int64_t count = 0, bytes = 0;
  for (std::string line; std::getline(lines, line); ++count, bytes += std::ssize(line) + 1) {
    // A power cut can leave zeros in place of what was last written.
    const size_t zeros = line.find('\0');
    const bool is_whole = !lines.eof() && zeros == std::string::npos;
    line.resize(std::min(zeros, line.size()));
    std::string opening = count < prompts.size() ? line_of(prompts[count], {}) : "";
    if (!opening.empty()) opening.resize(opening.rfind(key) + key.size());
    const bool is_ours =
        !opening.empty() && (is_whole ? line.starts_with(opening) && Json::accept(line)
                                      : line.starts_with(opening) || opening.starts_with(line));
    if (!is_ours) {
      refuse("{} line {} has changed since weft generate wrote it. Give {}.", file_.path().string(),
             count + 1, kOtherOut);
    }
    if (!is_whole) break;
  }
  if (lines.bad() || !lines.is_open()) fail("{} cannot be read.", file_.path().string());
  if (bytes < file_.size()) std::filesystem::resize_file(file_.path(), bytes);
  return count;
}

std::string CompletionsFile::line_of(const PromptRecord& prompt,
                                     const std::vector<Reply>& replies) const {
  Json texts, stops;
  for (const Reply& reply : replies) {
    texts.push_back(reply.text);
    stops.push_back(reply.stop());
  }
  const auto value = [&](const Json& list) {
    return has_lists_ || list.is_null() ? list : list[0];
  };
  Json added = {{completion_key(), value(texts)}, {has_lists_ ? "stops" : "stop", value(stops)}};
  if (!prompt.fault.empty()) added["error"] = prompt.fault;
  return prompt.line_with(added);
}

void CompletionsFile::append(const PromptRecord& prompt, const std::vector<Reply>& replies) {
  file_.write(line_of(prompt, replies) + "\n");
}

}  // namespace weft
