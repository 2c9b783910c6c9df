#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/files.h"
#include "data/dataset.h"

namespace weft {

enum class Overlong { kTruncate, kSkip };

// The parts of a dataset, which a folder tells apart by its files' names.
enum class Split { kTrain, kValidation, kTest };

// One of the things that --data names, with the settings after its `::`.
struct DataSource {
  std::string place;  // A path, a glob, a folder or a hub dataset.
  std::string name;   // Empty unless it is part of a mixture.
  std::optional<double> weight;
  std::vector<std::string> columns;  // They add to DataOptions::columns.
  std::optional<double> first;       // Only so many records are read, or this percentage of them.
  bool is_percentage = false;
  std::vector<Path> files;
};

struct DataOptions {
  std::vector<std::string> files;     // Each is a DataSource, as it was typed.
  std::vector<DataSource> sources;    // In their place, if they have been listed already.
  Split split = Split::kTrain;        // The part to take from a folder that has several.
  std::optional<DataKind> kind;       // By default, it follows from the data's columns.
  std::optional<int64_t> seq;         // The most tokens in a sequence. See longest_sequence().
  std::optional<int64_t> row_length;  // The length to pack to. By default, the data decides.
  int64_t step_rows = 0;  // The fewest rows that a step can take, or 0 if there are no steps.
  int64_t max_positions = INT32_MAX;
  int64_t vocab_size = 0;
  uint64_t seed = 0;
  bool shuffle = true;
  bool keep_tail = false;            // For evaluation: a stream's last, shorter row is kept.
  std::optional<int32_t> end_token;  // From config.json, for a tokenizer that names none.
  std::optional<int32_t> row_start;  // Takes the place of the first input in each row of a stream.
  Path model_folder;                 // Read only if the data needs a tokenizer or a template.

  std::vector<std::string> columns;             // Each is FIELD=COLUMN.
  std::optional<std::string> chat_template;     // A Jinja file, in place of the model's template.
  std::vector<std::string> template_arguments;  // Each is KEY=JSON.
  // The time that templates see, as "2026-01-31 14:00:00". Empty means the current time.
  std::string clock;
  Overlong overlong = Overlong::kTruncate;
  bool chat = false;  // Even a `prompt` string goes through the chat template.
  bool no_pack = false;
  bool skip_bad = false;
  bool parse_special = false;  // A special token typed in a message acts as one.

  // Without a `kind`, replies that are labelled as bad make the data KTO's, and aren't left out.
  bool learns_from_bad = false;
  int64_t reply_tokens = 0;  // The room after a prompt, where the model samples its own replies.

  bool keeps_prompts = false;  // Each record also gives a PromptRecord, with all its columns.
  bool needs_replies = true;   // Otherwise a prompt alone is a record too.
  std::optional<int64_t> max_prompts;
  std::string system;  // For the prompts that have no system message.

  int64_t longest_sequence() const { return seq.value_or(max_positions); }
};

}  // namespace weft
