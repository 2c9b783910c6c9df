#pragma once

// Chooses the row length when the user doesn't. docs/training.md gives the rules.

#include "data/options.h"

namespace weft {

constexpr int64_t kUsualRowLength = 1024;
// A fine-tune with fewer updates than this learns little, however much each one sees.
constexpr int64_t kEnoughSteps = 64;

// For a pretraining stream of that many tokens.
int64_t row_length_for_stream(int64_t tokens, const DataOptions& options);

// The length that examples are packed to. `tokens` and `longest` count one side of preference
// pairs.
int64_t row_length_for_examples(int64_t tokens, int64_t longest, const DataOptions& options);

}  // namespace weft
