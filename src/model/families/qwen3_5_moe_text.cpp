// Qwen3.5's mixture of experts, which has a shared expert behind a gate, and no dense layers.

#include "model/families/qwen3_5_text.h"

namespace weft {

ModelConfig read_qwen3_5_moe_text(const Settings& given) {
  const Settings json = given.with_defaults(R"({"num_experts": 256, "num_experts_per_tok": 8,
      "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "intermediate_size": 1})");
  if (json.is_set("mlp_only_layers")) json.reject("mlp_only_layers", "which this family lacks");
  return read_qwen_hybrid(json, 2, read_experts_with_gated_shared(json, true));
}

}  // namespace weft
