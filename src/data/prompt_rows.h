#pragma once

// Prompts as a run's training data, for objectives that learn from the model's own replies.

#include "data/open.h"

namespace weft {

// A row for each prompt that has no fault. `held_out` are the validation's prompts, and training
// leaves out every copy of them. Without those, it holds out `fraction` of the prompts.
Datasets open_prompt_rows(const DataOptions& options, std::optional<DataOptions> held_out,
                          double fraction);

}  // namespace weft
