#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/batch.h"

namespace weft {

class PromptSet;

// What rows are made of. Each objective learns from one kind.
enum class DataKind : uint8_t {
  kStream,    // Documents end to end, cut into rows.
  kExamples,  // Whole sequences, of which some tokens are learned.
  kPairs,     // A chosen and a rejected reply to each prompt.
  kLabelled,  // Replies that are each marked as good or bad.
  kPrompts,   // Prompts alone, to which the model samples its own replies.
};

enum class TokenUse : uint8_t { kNone, kRead, kLearned };

// The chat format that is saved with a model that was trained on replies.
struct ChatForm {
  // The Jinja source, if training used the default template or --chat-template.
  std::optional<std::string> new_template;
  std::vector<int32_t> turn_ends;  // The tokens that end a reply.
};

// One source's stretch of a run of tokens, examples or rows.
struct DataPart {
  int64_t begin = 0, end = 0;
  std::string name;  // Empty unless the data is a mixture.
  std::optional<double> weight;

  int64_t size() const { return end - begin; }
};

// Tokenized data, cut or packed into rows that can be read in any order. Its memory doesn't grow
// with the corpus.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual DataKind kind() const = 0;
  virtual int64_t rows() const = 0;
  virtual int64_t examples() const { return rows(); }
  virtual std::vector<DataPart> parts() const { return {{0, rows()}}; }
  // The length that rows were cut or packed to. For preference pairs it applies to each side.
  virtual int64_t row_length() const = 0;
  // The most tokens in any row.
  virtual int64_t row_tokens() const = 0;
  // Adds the sequences of one row to `batch`.
  virtual void append_row(int64_t row, Batch& batch) const = 0;
  // Changes when the rows do, so that a run is never resumed on other data.
  virtual uint64_t fingerprint() const = 0;
  // A checksum of the token shards, of which fingerprint() reads only the start. It reads up to 2
  // GiB.
  virtual uint64_t shards_checksum() const { return 0; }
  virtual ChatForm chat_form() const { return {}; }
  // Whether any example contains this token, and whether it is learned. A pretraining stream has no
  // examples, so it gives kNone.
  virtual TokenUse use_of(int32_t /*id*/) const { return TokenUse::kNone; }
  // If the rows are prompts.
  virtual const PromptSet* prompts() const { return nullptr; }
};

}  // namespace weft
