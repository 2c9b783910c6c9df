#pragma once

// Pretraining data: the tokens of all files, in order, as one stream.

#include <functional>
#include <memory>
#include <span>

#include "data/corpus.h"

namespace weft {

using RecordFilter = std::function<bool(const Example&)>;

// Hands the stream to `take` in pieces. An end token follows each record, and each text file but
// the last. A shard goes to `take_shard` whole and unread. Only `wanted` records are taken.
void tokenize_corpus(Corpus& corpus, const std::function<void(std::span<const int32_t>)>& take,
                     const std::function<void(const Source&)>& take_shard,
                     const RecordFilter& wanted = {});

class TokenStream {
 public:
  explicit TokenStream(Corpus& corpus, const RecordFilter& wanted = {});

  int64_t size() const { return size_; }
  uint64_t fingerprint() const { return fingerprint_; }
  uint64_t shards_checksum() const;
  // Refuses an id past the vocabulary.
  void read(int64_t first, std::span<int32_t> out) const;
  // The same for a row's inputs, which begin with DataOptions::row_start if there is one.
  void read_inputs(int64_t first, std::span<int32_t> out) const;

 private:
  struct Part {
    int64_t start;  // In the stream.
    MappedTokens tokens;
    std::string name;  // A shard's path, or empty.
  };
  void add(MappedTokens tokens, std::string name);

  std::vector<Part> parts_;
  int64_t size_ = 0;
  int64_t vocab_size_;
  std::optional<int32_t> row_start_;
  uint64_t fingerprint_ = 0;
};

// The tokens [begin, end) of a stream, as rows of `seq` inputs at a stride of `seq`.
struct StreamCut {
  int64_t begin;
  int64_t end;
  int64_t seq;
  bool keep_tail;

  int64_t rows() const;
};
std::unique_ptr<Dataset> cut_into_rows(std::shared_ptr<const TokenStream> stream, StreamCut cut);

}  // namespace weft
