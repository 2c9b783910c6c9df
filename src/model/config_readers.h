#pragma once

// Readers of what many families' config.json have in common. Defaults are Transformers'.

#include "model/standard_block.h"

namespace weft {

inline constexpr int64_t kMostLayers = 4096;
inline constexpr int64_t kMostExperts = 4096;

// What a family's configuration class has for the keys that a file leaves out.
struct FamilyDefaults {
  std::optional<int64_t> kv_heads, head_dim;
  int64_t max_positions = 32768;
  double eps = 1e-6;
  double theta = 1e4;
  bool tied = false;
  std::optional<int32_t> pad_token;
};

// All but the layers, under Llama's names. Its final norm is the layers' norm too.
ModelConfig read_llama_frame(const Settings& json, const FamilyDefaults& defaults);
int64_t read_layer_count(const Settings& json);
ops::Nonlinearity read_activation(const Settings& json, const char* key = "hidden_act",
                                  const char* fallback = "silu");
// The heads and the usual scale of their scores, but no positions.
AttentionSpec read_heads(const Settings& json, const ModelConfig& config,
                         const FamilyDefaults& defaults);
// A block as Llama's, without biases.
StandardBlock read_llama_block(const Settings& json, const ModelConfig& config,
                               const FamilyDefaults& defaults);

int64_t read_window(const Settings& json, int64_t fallback);
// For each layer, whether layer_types calls it `other` and not full_attention. Where that key is
// absent, `by_default(layer)` says.
std::vector<bool> read_layer_types(const Settings& json, const std::string& other,
                                   const std::function<bool(int64_t)>& by_default);

// Routed by a softmax, with the usual balance loss.
ExpertsSpec read_experts(const Settings& json, int64_t intermediate, bool normalize);

// Adds the layers of a Qwen model, which are `block` but for their windows and which are sparse.
// `slides(layer, max_window_layers)` is the family's rule where layer_types doesn't say.
void add_qwen_layers(const Settings& json, StandardBlock block, bool (*slides)(int64_t, int64_t),
                     ModelConfig& config);

}  // namespace weft
