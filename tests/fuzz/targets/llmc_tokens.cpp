// The input is one of llm.c's token shards. Its ids must lie inside it.

#include "formats/llmc_tokens.h"

#include "fuzz/targets.h"

void weft::fuzz::llmc_tokens(std::string_view bytes) {
  const MappedTokens tokens = read_token_shard(InputFile(bytes).path);
  if (tokens.count * (tokens.wide ? 4 : 2) > std::ssize(bytes)) fail("the ids are not in the file");
  std::vector<int32_t> ids(tokens.count);
  tokens.copy(0, ids);
}
