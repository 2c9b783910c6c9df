#pragma once

// Prompts to generate from, each with the record that it came from.

#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "formats/checksum.h"

namespace weft {

struct PromptRecord {
  std::string where;          // "chats.jsonl line 212"
  std::string fields = "{}";  // The record as a JSON object, with its numbers as they are spelled.
  std::string fault;          // Why it has no prompt. The members below are then empty.

  std::vector<int32_t> ids;
  bool is_turn = false;  // It asks for the assistant's reply in a chat.
  bool starts_in_reasoning = false, may_reason = false;  // As in ReplyFormat.
  // The space at the end of a plain prompt that `ids` leave out, because it is part of the reply's
  // first token.
  std::string overlap;
  std::string text;           // For people to read: of a chat, only the last message.
  std::string chat_settings;  // If a chat has any: the JSON list of its tools and its arguments.
  std::optional<std::string> expected;  // The data's reply, unless it has none or marks it as bad.

  uint64_t example = 0;  // In training, the checksum_of() its example.

  // `fields` and then `added`, on one line. A field whose name is among `added` is kept as
  // original_NAME.
  std::string line_with(const Json& added) const;
};

// The records are in temporary files, so its memory doesn't grow with their number.
class PromptSet {
 public:
  void append(const PromptRecord& prompt);
  PromptRecord operator[](int64_t index) const;

  int64_t size() const { return size_; }
  int64_t skipped() const { return skipped_; }  // Those among them that have a fault.
  int64_t longest() const { return longest_; }  // In tokens.
  // Changes with any record's tokens or fields, and not with the files' names.
  uint64_t fingerprint() const { return sum_.value(); }

 private:
  File records_ = File::temporary();
  File places_ = File::temporary();  // For each record, its offset and its size.
  int64_t bytes_ = 0, size_ = 0, skipped_ = 0, longest_ = 0;
  Checksum sum_;
};

}  // namespace weft
