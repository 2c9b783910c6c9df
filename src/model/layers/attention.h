#pragma once

#include "model/layers/dot_product_attention.h"
#include "model/layers/linear.h"
#include "model/layers/rope.h"

namespace weft {

// Multi-head or grouped-query self-attention, with its projections.
struct AttentionSpec {
  struct Names {
    // Three modules, or one that has all three.
    std::vector<std::string> qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    std::string out = "self_attn.o_proj";
    std::string q_norm = "self_attn.q_norm", k_norm = "self_attn.k_norm";
    std::string sinks;  // Empty if there are none.

    bool operator==(const Names&) const = default;
  };

  int64_t heads = 0, kv_heads = 0, head_dim = 0;
  int64_t window = 0;            // A token sees this many, itself included. 0 is all before it.
  float scale = 1;               // Of the scores.
  bool scales_by_layer = false;  // Layer i also divides them by i + 1.
  float cap = 0;                 // They are then squeezed to within ± this, unless it is 0.
  bool qkv_bias = false, out_bias = false;
  std::optional<RopeConfig> rope;
  std::optional<NormSpec> qk_norm;  // Of each head, before RoPE.
  Names names;

  Layer build(const Builder& builder) const;

  // The parts, for a family whose attention puts them together in another way.
  ops::Heads own_heads(const Builder& builder) const;
  LinearSpec input_projections(const Builder& builder) const;  // [q | k | v]
  Linear output_projection(const Builder& builder) const;

  bool operator==(const AttentionSpec&) const = default;
};

}  // namespace weft
