#pragma once

#include "core/log.h"
#include "session/task.h"

namespace weft {

struct TaskEvaluation {
  TaskResult result;
  int64_t prompts = 0, skipped = 0;
  int64_t wrong = 0;  // On rank 0: the replies that are in `wrong_file`.
  Path wrong_file;    // Empty if there is none.
  std::optional<uint64_t> seed;

  // As --json prints it.
  Json json() const;
};

// Generates replies to the test split of the data, and scores them. The wrong ones go to `out` or,
// if that is empty, to a new file in $TMPDIR. Every rank calls it.
TaskEvaluation evaluate_task(JobConfig config, const Path& out, LogSink sink,
                             Rendezvous* rendezvous = nullptr);

}  // namespace weft
