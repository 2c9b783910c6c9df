#pragma once

#include "text/tokenizer.h"

namespace weft {

// The text of a reply as its tokens come, up to the first stop string, which is left out.
class ReplyText {
 public:
  ReplyText(const Tokenizer& tokenizer, std::span<const int32_t> prompt,
            std::vector<std::string> stops);

  // Returns the text that is now certain. Part of a character, and what may be the start of a stop
  // string, are held back.
  std::string push(int32_t id);
  // Returns what was held back.
  std::string finish();
  bool has_stopped() const { return has_stopped_; }

 private:
  std::string release(std::string_view piece, bool is_last);

  StreamDecoder decoder_;
  std::vector<std::string> stops_;
  std::string held_;
  bool has_stopped_ = false;
};

}  // namespace weft
