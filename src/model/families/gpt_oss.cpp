// gpt-oss: attention with sinks and, in every other layer, a short window; and experts with biases
// and a clamped SwiGLU.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_gpt_oss(const Settings& given) {
  const Settings json = given.with_defaults(R"({"num_local_experts": 128, "num_experts_per_tok": 4,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})");
  if (json.number("swiglu_limit", 7) != 7) json.reject("swiglu_limit", "and weft implements 7");
  const FamilyDefaults defaults{
      .kv_heads = 8, .head_dim = 64, .max_positions = 131072, .eps = 1e-5, .theta = 150000};
  ModelConfig config = read_llama_frame(json, defaults);
  config.expert_layout = ExpertLayout::kAlternating;

  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", true);
  block.attention.names.sinks = "self_attn.sinks";
  block.is_sparse = true;
  // The softmax of the k best logits is the k best of the softmax, normalized.
  block.experts = read_experts(json, block.mlp.intermediate, true);
  // The published files switch the balance loss off, and leave its weight at 0.9, at which it would
  // rival the task's own gradient.
  if (json.number("router_aux_loss_coef", 0.9) > 0.1 && !json.flag("output_router_logits", false))
    block.experts.router.routing.balance = 0;
  block.experts.router.name = "mlp.router";
  block.experts.router.has_bias = block.experts.expert.bias = true;
  block.experts.expert.activation = ops::Nonlinearity::kClampedSwiglu;

  const auto by_default = [](int64_t layer) { return layer % 2 == 0; };
  for (const bool slides : read_layer_types(json, "sliding_attention", by_default)) {
    block.attention.window = slides ? read_window(json, 128) : 0;
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
