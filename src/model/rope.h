#pragma once

#include "model/config.h"
#include "model/settings.h"

namespace weft {

// From Transformers 5's rope_parameters, or 4's rope_theta and rope_scaling.
RopeConfig read_rope(const Settings& config, int64_t head_dim, int64_t max_positions,
                     double default_theta);

// ops::Rope's table, on the host: fp32 [positions, head_dim].
Tensor rope_angles(const RopeConfig& rope, int64_t positions);

}  // namespace weft
