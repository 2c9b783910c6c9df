#pragma once

// A model's README.md, with the header that the hub reads.

#include "core/json.h"

namespace weft {

// From a run's `settings`, as run.json has them, and the `metrics` of its first and its chosen
// step. It names files without their folders, since cards get published.
//
// Both functions leave alone a README.md that weft didn't write, or that has been edited since.
void write_model_card(const Path& folder, const Json& settings, const Json& first,
                      const Json& metrics);

// For a model that was exported from the one in `from`.
void carry_model_card(const Path& from, const Path& to);

}  // namespace weft
