#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/files.h"

namespace weft {

struct Pipeline;

struct EncodeOptions {
  bool add_special = false;   // What the post-processor adds, such as a first BOS.
  bool parse_special = true;  // Whether "<|endoftext|>" in the text is that token or plain text.
};

// The bytes [begin, end) of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  bool operator==(const ByteRange&) const = default;
};

// Added tokens that are encoded as plain text where they touch one of `ranges`. Both lists are
// sorted.
struct TextGuard {
  std::span<const ByteRange> ranges;
  std::span<const int32_t> tokens;
};

// A BPE tokenizer that gives Hugging Face's ids. Cheap to copy, and safe to share among threads.
class Tokenizer {
 public:
  // A model folder, a tokenizer.json, or llm.c's tokenizer .bin, which can only decode.
  static Tokenizer load(const Path& folder_or_file);
  static bool exists_in(const Path& folder);

  // A long text uses all cores. Refuses bytes that aren't UTF-8.
  std::vector<int32_t> encode(std::string_view text, EncodeOptions options = {}) const;

  struct Located {
    std::vector<int32_t> ids;
    std::vector<ByteRange> places;  // [ids]: where each token stands in the text.
  };
  // With `from`, it encodes only the bytes from there on, as the continuation of text that is
  // already encoded.
  Located encode_located(std::string_view text, TextGuard guard, size_t from = 0) const;
  // An offset near the end of `start` at which any text that begins with `start` can be split and
  // encoded in two parts without changing its ids. It may be 0.
  size_t late_cut(std::string_view start) const;

  // Bytes that aren't UTF-8 become U+FFFD, and an id with no token gives nothing.
  std::string decode(std::span<const int32_t> ids, bool skip_special = false) const;

  int64_t size() const;  // One past the largest id.
  std::optional<int32_t> bos() const;
  std::optional<int32_t> eos() const;
  std::optional<int32_t> id_of(std::string_view token) const;
  // As tokenizer.json spells it; empty for an id with no token.
  std::string_view token(int32_t id) const;
  // What a token adds to a text, which may be part of a character.
  std::string bytes(int32_t id) const;
  bool is_special(int32_t id) const;
  bool is_added(int32_t id) const;  // Added tokens, including special ones, are matched whole.

 private:
  friend class StreamEncoder;
  friend class StreamDecoder;
  explicit Tokenizer(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

  std::shared_ptr<const Pipeline> pipeline_;
};

// Encodes a text of any length, given in pieces that may end anywhere, to the ids that encode()
// gives for the whole. It holds a few megabytes and uses all cores.
class StreamEncoder {
 public:
  explicit StreamEncoder(const Tokenizer& tokenizer, EncodeOptions options = {});

  // Both append to `out`. After finish(), the next feed() starts a new text.
  void feed(std::string_view text, std::vector<int32_t>& out);
  void finish(std::vector<int32_t>& out);

 private:
  Tokenizer tokenizer_;
  EncodeOptions options_;
  std::string pending_;
  size_t encoded_ = 0;   // The bytes of this text that came before `pending_`.
  size_t searched_ = 0;  // The bytes of `pending_` that hold no place to cut.
};

// The text of the tokens that follow a prompt, as they come. Never splits a character.
class StreamDecoder {
 public:
  StreamDecoder(const Tokenizer& tokenizer, std::span<const int32_t> prompt);

  std::string push(int32_t id);
  std::string finish();

 private:
  Tokenizer tokenizer_;
  std::string unfinished_;  // The first bytes of a character.
  bool at_start_ = true;
};

}  // namespace weft
