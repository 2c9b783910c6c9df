#pragma once

#include "model/config_readers.h"
#include "model/layers/gated_delta_net.h"

namespace weft {

// Each head of q_proj has its query and then a gate, whose sigmoid multiplies the head's result.
struct GatedAttention : AttentionSpec {
  Layer build(const Builder& builder) const;
  bool operator==(const GatedAttention&) const = default;
};

// A model with Qwen3.5's mixers. A layer has `experts` if there are any and is_sparse_qwen_layer().
ModelConfig read_qwen_hybrid(const Settings& json, int64_t kv_heads,
                             const std::optional<ExpertsSpec>& experts,
                             bool grouped_projections = false);

}  // namespace weft
