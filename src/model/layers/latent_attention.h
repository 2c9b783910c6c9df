#pragma once

#include "model/layer_spec.h"

namespace weft {

// DeepSeek's multi-head latent attention (MLA). Queries, keys and values are expanded from narrow
// latents. A head of q or k has `plain` features and then rotated ones, and all the heads of k have
// the same rotated features.
struct LatentAttention {
  int64_t heads = 0;
  int64_t q_rank = 0;  // 0 is a plain projection.
  int64_t kv_rank = 0;
  int64_t plain = 0, value_dim = 0;
  RopeConfig rope;
  float scale = 1;
  bool bias = false;

  Layer build(const Builder& builder) const;
  bool operator==(const LatentAttention&) const = default;
};

}  // namespace weft
