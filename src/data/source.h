#pragma once

// What a data file holds.

#include <optional>

#include "data/options.h"
#include "data/shape.h"
#include "formats/llmc_tokens.h"
#include "formats/records.h"

namespace weft {

// An open data file, which holds token ids, plain text or records, or is empty. It is read only
// once, so it may be a pipe.
struct Source {
  Path path;
  std::optional<MappedTokens> shard;
  std::optional<Input> text;
  Records records;
  std::string_view unit = "line";  // What a record's place counts.

  bool empty() const { return !shard && !text && !records; }
  std::string where(const Record& record) const;  // "chats.jsonl line 212"
};

// Gives records while `left`, which it counts down, is above 0.
Records counted_down(Records all, int64_t& left);

// `split` chooses among a workbook's sheets, if they are named after splits. Parquet and
// Arrow files give only the columns that might be used, or with `all_columns`, all but media.
Source open_source(const Path& path, const Columns& columns, Split split, bool all_columns);

}  // namespace weft
