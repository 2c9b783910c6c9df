// Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's mixture, with DeltaNet's projections stored together.

#include "model/families/qwen3_5_text.h"

namespace weft {

ModelConfig read_qwen3_next(const Settings& given) {
  const Settings json = given.with_defaults(R"({"num_experts": 512, "num_experts_per_tok": 10,
      "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})");
  return read_qwen_hybrid(
      json, 2, read_experts_with_gated_shared(json, json.flag("norm_topk_prob", true)), true);
}

}  // namespace weft
