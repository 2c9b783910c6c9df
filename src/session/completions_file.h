#pragma once

#include "data/prompt_set.h"
#include "session/prompter.h"
#include "train/agreement.h"

namespace weft {

// The --out of `weft generate --data`: a line for each record, in order. A hidden file beside it
// says how they were made, so that a run can go on from any byte at which another was killed.
class CompletionsFile {
 public:
  // What a run draws or finds for itself, and one that goes on from it must take over.
  struct Start {
    std::optional<uint64_t> seed;
    std::string clock;  // As in DataOptions.
  };

  // Takes hold of the file, and changes nothing yet. Refuses one that weft didn't write, unless it
  // may `overwrite`. With `has_lists`, a line has a list of completions.
  CompletionsFile(const Path& path, bool overwrite, bool has_lists);
  CompletionsFile(const CompletionsFile&) = delete;
  ~CompletionsFile();

  // Empty for a new file.
  const Start& earlier_start() const { return start_; }

  // Returns the number of records that have their lines already, and drops any part of a line after
  // those. Refuses a file of other `settings` or other prompts.
  int64_t begin(const Description& settings, const Start& start, const PromptSet& prompts);
  // `replies` is empty for a prompt with a fault.
  void append(const PromptRecord& prompt, const std::vector<Reply>& replies);
  void sync() { file_.sync(); }

 private:
  void read_note();
  void require_same(const Description& settings) const;
  int64_t keep_whole_lines(const PromptSet& prompts);
  std::string line_of(const PromptRecord& prompt, const std::vector<Reply>& replies) const;
  std::string completion_key() const { return has_lists_ ? "completions" : "completion"; }

  bool was_new_, has_lists_;
  File file_;
  Path note_path_;
  std::optional<Description> settings_;  // Those of the earlier run, if this one may go on from it.
  Start start_;
  bool has_begun_ = false;
};

}  // namespace weft
