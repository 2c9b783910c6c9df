#pragma once

#include "cli/command_line.h"
#include "core/files.h"
#include "ops/backend.h"

namespace weft::cli {

// --dump, --profile and --log-ops.
struct TraceOptions {
  std::string dump, timeline;
  std::vector<std::string> dump_names;
  std::vector<int64_t> dump_steps;
  bool profile = false, log_ops = false;
  Path summary;  // Where a command that has a folder keeps the profile.

  void declare(Options& options);
  // Gives `backend` itself when nothing was asked for. Among several ranks each dumps into a folder
  // of its own, and only the first profiles and logs.
  std::unique_ptr<Backend> wrap(std::unique_ptr<Backend> backend, int rank, int ranks) const;
};

}  // namespace weft::cli
