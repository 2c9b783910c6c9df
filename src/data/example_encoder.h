#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "data/corpus.h"
#include "text/chat_template.h"

namespace weft {

// Turns the fields of a record into what an objective learns from, or into a prompt. Safe to share
// among threads.
class ExampleEncoder {
 public:
  explicit ExampleEncoder(Corpus& corpus);

  // For a pair, the chosen side's sequences and then the rejected side's. Throws LeftOut for a
  // record that is marked as not to be learned.
  std::vector<Sequence> encode(const Json& fields);
  // Fills in the tokens that encode() puts before the record's last reply, or its chosen one, and
  // that reply's text. The record need not have a reply.
  void find_prompt(const Json& fields, PromptRecord& prompt);

  // Call these once all records are encoded. finish() reports what only the whole dataset shows.
  void finish() const;
  ChatForm chat_form() const;

 private:
  void check_label(const Json& label);
  std::vector<Sequence> encode_side(const Json& fields, const std::string& reply);
  Sequence encode_raw(const std::string& text, size_t prompt_bytes) const;
  std::vector<Sequence> encode_chat(const Json& fields, const std::string& reply);
  void find_raw_prompt(const std::string& text, const std::string& reply,
                       PromptRecord& prompt) const;
  void find_chat_prompt(const Json& fields, const std::string& reply, PromptRecord& prompt);
  std::string written_reply(Conversation conversation);
  void name_unused_keys(const Conversation& conversation);
  void check_system_messages(const Conversation& conversation);
  void check_silence_is_allowed(const Json& fields) const;
  const ChatTemplate& chat_template();

  Corpus& corpus_;
  const DataOptions& options_;
  DataKind kind_;
  bool keeps_bad_;  // Replies that are labelled so.
  Tokenizer tokenizer_;
  std::optional<int32_t> first_token_;  // BOS, if the tokenizer starts a text with it.
  int32_t end_token_;
  std::atomic<int64_t> raw_records_ = 0, conversations_ = 0;
  std::atomic<bool> has_false_label_ = false, has_other_label_ = false;
  std::atomic<bool> adapted_ = false;  // Some conversation needs the template's preamble.

  std::mutex mutex_;                      // Guards the members below.
  std::optional<ChatTemplate> template_;  // Raw strings need none, so it is loaded late.
  std::set<int32_t> turn_ends_;
  // The (role, key) pairs seen in messages.
  std::set<std::pair<std::string, std::string>> seen_keys_;
};

}  // namespace weft
