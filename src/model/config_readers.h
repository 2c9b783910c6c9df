#pragma once

// Readers of what many families' config.json have in common. Defaults are Transformers'.

#include "model/blocks.h"

namespace weft {

inline constexpr int64_t kMostLayers = 4096;
inline constexpr int64_t kMostHeads = 4096;
inline constexpr int64_t kMostExperts = 4096;

// What a family's configuration class has for the keys that a file leaves out.
struct FamilyDefaults {
  std::optional<int64_t> kv_heads, head_dim;
  int64_t max_positions = 32768;
  double eps = 1e-6;
  double theta = 1e4;
  bool tied = false;
  std::optional<int32_t> pad_token;
  std::optional<double> rotated_share;  // Of a head, in a family that has partial_rotary_factor.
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

// A soft cap, which is 0 if the key is null.
float read_cap(const Settings& json, const char* key, double fallback = 0);
int64_t read_window(const Settings& json, int64_t fallback);
// For each layer, whether layer_types calls it `other` and not full_attention. Where that key is
// absent, `by_default(layer)` says.
std::vector<bool> read_layer_types(const Settings& json, const std::string& other,
                                   const std::function<bool(int64_t)>& by_default);

// Routed by a softmax, with the usual balance loss.
ExpertsSpec read_experts(const Settings& json, int64_t intermediate, bool normalize);

// With a shared expert behind a gate, as Qwen2's and Qwen3.5's are.
ExpertsSpec read_experts_with_gated_shared(const Settings& json, bool normalize);
// Whether a layer of one of Qwen's mixtures has experts.
bool is_sparse_qwen_layer(const Settings& json, int64_t layer);

// Adds the layers of a Qwen model, which are `block` but for their windows and which are sparse.
// `slides(layer, max_window_layers)` is the family's rule where layer_types doesn't say.
void add_qwen_layers(const Settings& json, StandardBlock block, bool (*slides)(int64_t, int64_t),
                     ModelConfig& config);

}  // namespace weft
