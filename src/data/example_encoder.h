#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "data/corpus.h"
#include "text/chat_template.h"

namespace weft {

// Turns the fields of a record into what SFT or DPO learns from. Safe to share among threads.
class ExampleEncoder {
 public:
  explicit ExampleEncoder(Corpus& corpus);

  // One sequence for SFT; chosen and rejected for DPO.
  std::vector<Sequence> encode(const Json& fields);

  // Once all records are encoded.
  void warn_of_two_forms() const;
  ChatForm chat_form() const;

 private:
  Sequence encode_side(const Json& fields, const std::string& reply);
  Sequence encode_plain(const std::string& text, size_t prompt_bytes) const;
  Sequence encode_chat(const Json& fields, const std::string& reply);
  void check_silence_is_allowed() const;
  const ChatTemplate& chat_template();

  const DataOptions& options_;
  Objective objective_;
  Tokenizer tokenizer_;
  std::optional<int32_t> first_token_;  // BOS, if the tokenizer starts a text with it.
  int32_t end_token_;
  std::atomic<int64_t> plain_records_ = 0, conversations_ = 0;

  std::mutex loading_;
  std::optional<ChatTemplate> template_;  // Plain strings need none, so it is loaded late.
};

}  // namespace weft
