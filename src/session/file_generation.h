#pragma once

#include "core/log.h"
#include "session/job_config.h"

namespace weft {

struct GeneratedFile {
  int64_t records = 0;
  int64_t skipped = 0;           // Those among them that have an error in place of a completion.
  int64_t resumed = 0;           // Those that an earlier run had written.
  std::optional<uint64_t> seed;  // None if the replies are greedy.
};

// Writes each record of the data to `out` with its replies, or goes on where the same job stopped.
GeneratedFile generate_file(JobConfig config, const Path& out, bool overwrite, LogSink sink);

// Refuses an --out that is one of the data's files.
void require_apart_from_data(const Path& out, const DataOptions& data);

}  // namespace weft
