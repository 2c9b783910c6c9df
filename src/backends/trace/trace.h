#pragma once

// Ways to see inside a run. Each wraps any back end, and isn't there unless it is asked for.

#include <vector>

#include "core/files.h"
#include "ops/backend.h"

namespace weft::trace {

// Says each operation, with its scopes and shapes.
std::unique_ptr<Backend> with_log(std::unique_ptr<Backend> inner);

// A dump's list of its tensors, in the order of execution: a name, a tab and a type on each line.
inline constexpr std::string_view kDumpIndex = "index.tsv";

struct DumpSettings {
  Path folder;
  std::vector<std::string> names;       // Patterns for any part of a name. None keeps all.
  std::vector<int64_t> steps = {0, 1};  // 0 is what happens outside the training steps.
};

// Writes what each operation wrote as folder/SCOPES/OPERATION.N.ARGUMENT.npy, where N counts that
// operation's calls in those scopes.
std::unique_ptr<Backend> with_dump(std::unique_ptr<Backend> inner, DumpSettings settings);

// Times each operation on the device. When the back end closes, it measures the device's ceilings,
// prints a table, writes the same as JSON to `summary`, and finishes `timeline`. Either path may be
// empty.
std::unique_ptr<Backend> with_profile(std::unique_ptr<Backend> inner, const Path& timeline,
                                      const Path& summary);

}  // namespace weft::trace
