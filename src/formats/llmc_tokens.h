#pragma once

// llm.c's token shards: 256 int32 (magic, version, count, zeros), then 16-bit or 32-bit ids.

#include <cstdint>
#include <span>

#include "core/files.h"

namespace weft {

// Token ids in a mapped file.
struct MappedTokens {
  Memory memory;
  int64_t count = 0;
  bool wide = true;  // 32 bits each, rather than 16.

  void copy(int64_t first, std::span<int32_t> out) const;
};

// Whether this is a regular file that starts with either version's magic number.
bool is_token_shard(const Path& path);
MappedTokens read_token_shard(const Path& path);

// Writes the 16-bit version where the vocabulary allows. Nothing is at `path` before commit().
class TokenShardWriter {
 public:
  TokenShardWriter(const Path& path, int64_t vocab_size);

  void append(std::span<const int32_t> ids);
  void commit();

 private:
  void write_header();

  Path path_;
  AtomicFile file_;
  bool wide_;
  int64_t count_ = 0;
};

}  // namespace weft
