#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/prompt_set.h"

namespace weft {

struct Sequence {
  std::vector<int32_t> ids;
  std::vector<uint8_t> learned;  // [ids]: 1 where the model is taught to predict this token.
  bool rejected = false;         // It is of a pair's rejected side, or is labelled as bad.

  int64_t supervised() const;
};

// The sequences of one record. A conversation needs several if its template renders a turn
// differently once another follows it. In a pair, the chosen side's sequences come first.
struct Example {
  std::vector<Sequence> sequences;
  std::string where;    // "chats.jsonl line 212"
  PromptRecord prompt;  // Only under DataOptions::keeps_prompts.
};

// What reading the data found. For pretraining, an example is a record or a whole file.
struct DataReport {
  DataKind kind = DataKind::kStream;
  std::string shape;  // "conversations"
  int64_t files = 0;
  int64_t examples = 0;  // This and the token counts leave out skipped examples.
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  int64_t rows = 0, row_length = 0;

  int64_t bad = 0;          // Records skipped under --skip-bad.
  int64_t left_out = 0;     // Records that are marked as not to be learned.
  int64_t too_long = 0;     // Examples skipped for their length.
  int64_t truncated = 0;    // Examples kept, but cut.
  int64_t empty_files = 0;  // Skipped.
  // The first few skipped or truncated records, each with its location and cause.
  std::vector<std::string> losses;
  // What records hold and training doesn't use, beyond the columns that `shape` names.
  std::set<std::string> unused;

  // Before truncation: lengths[i] counts the examples of more than 2^(i-1) tokens, up to 2^i.
  std::array<int64_t, 64> lengths{};
  int64_t longest = 0;

  std::optional<std::string> new_template;  // As in ChatForm.
  std::vector<Example> first_examples;      // For pretraining, the first rows.

  int64_t skipped() const { return bad + left_out + too_long; }
  std::string unused_line() const;  // Empty if nothing is unused.
  void count_length(int64_t length);
  // Adds one to `counter`, which is one of this report's.
  void count_loss(int64_t& counter, const std::string& where, std::string_view cause);
};

}  // namespace weft
