#pragma once

#include <cmath>

#include "model/layer_spec.h"

namespace weft {

// Mamba-2 (Dao and Gu, 2024). Its state space model is linear attention with a decaying state, in
// which C is the query, B the key and x the value.
struct Mamba2 {
  std::string prefix;  // Of its weights' names: "mixer."
  int64_t heads = 0, head_dim = 0;
  int64_t groups = 0;  // Of heads that share B and C.
  int64_t state_size = 0;
  int64_t taps = 4;
  int64_t norm_groups = 1;
  float eps = 0;
  float least_step = 0, most_step = INFINITY;
  bool convolution_bias = true, projection_bias = false;

  void read_step_limits(const Settings& json);
  Layer build(const Builder& builder) const;
  bool operator==(const Mamba2&) const = default;
};

}  // namespace weft
