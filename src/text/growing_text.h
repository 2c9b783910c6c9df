#pragma once

#include "text/tokenizer.h"

namespace weft {

// Tokenizes a series of texts with a common prefix, such as the prompts of one conversation, in a
// time that depends only on what changed.
class GrowingText {
 public:
  // `guarded` are the tokens of TextGuard, and must outlive this object.
  GrowingText(const Tokenizer& tokenizer, std::span<const int32_t> guarded)
      : tokenizer_(tokenizer), guarded_(guarded) {}

  // What Tokenizer::encode_located() gives. Valid until the next call.
  const Tokenizer::Located& encode(const std::string& text, const std::vector<ByteRange>& plain);

 private:
  const Tokenizer& tokenizer_;
  std::span<const int32_t> guarded_;
  std::string text_;
  std::vector<ByteRange> plain_;
  Tokenizer::Located tokens_;
};

}  // namespace weft
