#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace weft {

// What comes before a piece, which decides whether it is given a leading space.
enum class Start {
  kText,       // Nothing.
  kFresh,      // An added token, or another piece.
  kContinued,  // The rest of the same piece, which was cut to be encoded in parts.
};

// Some UTF-8 text on its way through a tokenizer.
struct TextPiece {
  std::string_view text;
  const uint32_t* origins = nullptr;  // [bytes]: offsets in the caller's text; null if not wanted.
  Start start = Start::kText;

  TextPiece slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin), origins != nullptr ? origins + begin : nullptr,
            begin == 0 ? start : Start::kFresh};
  }
  // Where the bytes [begin, end), at least one, came from.
  ByteRange origin(size_t begin, size_t end) const {
    return {origins[begin], size_t{origins[end - 1]} + 1};
  }
};

// A changed copy of a piece, built from left to right.
class Rewrite {
 public:
  explicit Rewrite(TextPiece source) : source_(source) { text_.reserve(source.text.size() + 8); }

  // Puts `text` in place of the source's bytes [begin, end), and keeps those before them.
  void replace(size_t begin, size_t end, std::string_view text) {
    keep_until(begin);
    text_ += text;
    done_ = end;
    if (source_.origins == nullptr || text.empty()) return;
    const size_t last = source_.text.size() - 1;
    origins_.insert(origins_.end(), text.size(), source_.origins[std::min(begin, last)]);
    if (end > begin) origins_.back() = source_.origins[end - 1];
  }

  // Valid while this object lives.
  TextPiece finish() {
    keep_until(source_.text.size());
    return {text_, source_.origins != nullptr ? origins_.data() : nullptr, source_.start};
  }

 private:
  void keep_until(size_t end) {
    text_ += source_.text.substr(done_, end - done_);
    if (source_.origins != nullptr) {
      origins_.insert(origins_.end(), source_.origins + done_, source_.origins + end);
    }
    done_ = end;
  }

  TextPiece source_;
  size_t done_ = 0;
  std::string text_;
  std::vector<uint32_t> origins_;
};

}  // namespace weft
