#pragma once

#include "model/layers/attention.h"
#include "model/layers/experts.h"

namespace weft {

// The block of GPT-2, Llama and most that followed them: attention and then an MLP or a mixture of
// experts, each after a norm and inside a residual connection.
struct StandardBlock {
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;
  ExpertsSpec experts;
  bool is_sparse = false;  // It has `experts` in place of `mlp`.
  std::string attention_norm_name = "input_layernorm", mlp_norm_name = "post_attention_layernorm";

  Layer build(const Builder& builder) const;
  bool operator==(const StandardBlock&) const = default;
};

}  // namespace weft
