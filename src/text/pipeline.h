#pragma once

#include <unordered_map>

#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/normalizer.h"
#include "text/pre_tokenizer.h"
#include "text/token_decoder.h"

namespace weft {

// The stages of a tokenizer, in the order that text passes through them.
struct Pipeline {
  std::string source;  // The file, for messages.
  bool can_encode = true;

  AddedTokenFinder raw_tokens;
  Normalizer normalizer;
  AddedTokenFinder normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe model;
  std::vector<int32_t> prefix, suffix;  // What the post-processor adds.
  TokenDecoder decoder;

  TokenTable added;
  std::vector<bool> special;  // [ids], or fewer.
  std::optional<int32_t> bos, eos;

  struct Job {
    std::vector<int32_t>& ids;                 // Appended to.
    std::vector<ByteRange>* places = nullptr;  // Likewise; needs the piece's origins.
    bool parse_special = true;
    TextGuard guard;  // Needs the origins too.
  };
  // On the calling thread.
  void encode(TextPiece piece, const Job& job) const;

  // How many bytes on each side of a cut can affect whether it is safe.
  size_t cut_reach() const;
  // The first place in [from, to) where the text can be encoded as two parts, the second with
  // Start::kContinued, and give the same ids.
  std::optional<size_t> find_cut(std::string_view text, size_t from, size_t to) const;

 private:
  bool can_cut(std::string_view text, size_t at) const;
};

}  // namespace weft
