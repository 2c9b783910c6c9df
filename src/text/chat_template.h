#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "text/tokenizer.h"

namespace weft {

struct ChatOptions {
  bool add_generation_prompt = false;  // Ends with the header of a reply.
  bool last_turn_only = false;         // Learns only the last of the assistant's turns.
  bool parse_special_in_content = false;
};

// A model's Jinja chat template. Cheap to copy, and safe to share among threads.
class ChatTemplate {
 public:
  // From `override_file`, else chat_template.jinja, else tokenizer_config.json, else the default.
  static ChatTemplate load(const Path& model_folder, const Tokenizer& tokenizer,
                           const std::optional<Path>& override_file = std::nullopt);

  bool is_default() const;
  const std::string& source() const;

  struct Encoded {
    std::string text;
    std::vector<int32_t> ids;
    std::vector<uint8_t> learned;  // [ids]: 1 in the assistant's turns, less their headers.
  };
  // `messages` is a list of {"role", "content", ...}; `tools` is a list or null. A conversation
  // that the template rejects is refused.
  Encoded encode(const Json& messages, const Json& tools, ChatOptions options = {}) const;

  // The tokens that end a reply.
  std::vector<int32_t> end_of_turn_ids() const;

 private:
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace weft
