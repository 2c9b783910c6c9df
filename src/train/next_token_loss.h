#pragma once

#include "train/objective.h"

namespace weft {

// The mean cross-entropy of the supervised tokens.
std::unique_ptr<Loss> make_next_token_loss(Backend& backend, const LossSettings& settings);

}  // namespace weft
