#pragma once

#include "core/json.h"

namespace weft::report {

// A longer series is thinned to between half this many points and this many.
constexpr size_t kMostPoints = 4096;

// Reads a metrics.jsonl of any length, perhaps while it is being written. Gives
//   steps, tokens, skipped: totals so far
//   series: for each numeric field, its `last`, `least` and `most` values, the steps of those two,
//           and `points`: [step, tokens, value], or for several steps [step, tokens, mean, min,
//           max]
Json read_metrics(const Path& path);

}  // namespace weft::report
