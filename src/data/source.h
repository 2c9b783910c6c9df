#pragma once

// The files that --data names, and what each holds.

#include <optional>
#include <vector>

#include "data/shape.h"
#include "formats/llmc_tokens.h"
#include "formats/records.h"

namespace weft {

// Paths in the order given; a glob's or a folder's files in sorted order.
std::vector<Path> list_data_files(const std::vector<std::string>& patterns);

// An open data file, which holds one of three things. It is read only once, so it may be a pipe.
struct Source {
  Path path;
  std::optional<MappedTokens> shard;
  std::optional<Input> text;
  Records records;
  std::string_view unit = "line";  // What a record's place counts.

  std::string where(const Record& record) const;  // "chats.jsonl line 212"
};

Source open_source(const Path& path, const Columns& columns);

}  // namespace weft
