#pragma once

#include "model/layers/attention.h"
#include "model/layers/experts.h"
#include "model/layers/norm.h"
#include "model/tape/arithmetic.h"

namespace weft {

// The block of GPT-2, Llama and most that followed them: attention and then an MLP or a mixture of
// experts, each after a norm and inside a residual connection. `Mixer` is a kind of attention, or
// whatever mixes tokens in its place.
template <class Mixer>
struct PreNormBlock {
  NormSpec norm;
  Mixer attention;
  MlpSpec mlp;
  ExpertsSpec experts;
  bool is_sparse = false;  // It has `experts` in place of `mlp`.
  std::string attention_norm_name = "input_layernorm", mlp_norm_name = "post_attention_layernorm";
  float residual_scale = 1;  // Of both updates.

  Layer build(const Builder& builder) const {
    const Norm attention_norm(builder, attention_norm_name, norm);
    const Norm mlp_norm(builder, mlp_norm_name, norm);
    const Layer attend = attention.build(builder);
    const Layer feed_forward = is_sparse ? Layer(Experts(builder, experts)) : Mlp(builder, mlp);
    return [=, scale = residual_scale](Var x) {  // x: [tokens, width]
      x = x + scaled(attend(attention_norm(x)), scale);
      return x + scaled(feed_forward(mlp_norm(x)), scale);
    };
  }

  // The same block around another mixer.
  template <class Other>
  PreNormBlock<Other> with(const Other& mixer) const {
    return {norm,          mixer,         mlp, experts, is_sparse, attention_norm_name,
            mlp_norm_name, residual_scale};
  }
  bool operator==(const PreNormBlock&) const = default;
};

using StandardBlock = PreNormBlock<AttentionSpec>;

// Gemma's and GLM-4's block, which has a norm on both sides of each sublayer.
struct SandwichBlock {
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;
  // In the order in which they run.
  std::array<std::string, 4> norm_names = {"input_layernorm", "post_attention_layernorm",
                                           "pre_feedforward_layernorm",
                                           "post_feedforward_layernorm"};

  Layer build(const Builder& builder) const;
  bool operator==(const SandwichBlock&) const = default;
};

}  // namespace weft
