#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/settings.h"
#include "ops/activation.h"
#include "ops/norm.h"
#include "weights/parameter.h"

namespace weft {

// Modules, without ".weight". Several names in a list are stacked into one product.
struct MlpNames {
  std::vector<std::string> up;  // {gate, up}, or one name where there is no gate.
  std::string down;

  bool operator==(const MlpNames&) const = default;
};

// What a family's files call things.
struct WeightNames {
  std::string body;  // The prefix of all but the head. Some files leave it out.
  std::string embedding, positions, final_norm, head;
  std::string blocks;  // Followed by ".N.", and then by those below.
  std::string attention_norm, mlp_norm;
  std::vector<std::string> qkv;
  std::string attention_out, q_norm, k_norm;
  MlpNames mlp;
  std::string router, experts;  // `experts` is followed by ".N.", and then by `expert`.
  MlpNames expert, shared_expert;
  std::string shared_gate;
  bool transposed = false;  // Blocks' matrices are stored [inputs, outputs].

  bool operator==(const WeightNames&) const = default;
};

struct RopeConfig {
  std::vector<float> frequencies;  // [head_dim / 2]; none where positions are learned.
  float magnitude = 1;             // YaRN scales q and k.

  // What those were made from, for formats that state it.
  std::string scaling;
  float theta = 0, factor = 1;
  int64_t trained_positions = 0;
  bool is_usual_yarn = false;  // With the default ramp and magnitude.

  bool operator==(const RopeConfig&) const = default;
};

struct ExpertsConfig {
  int64_t count = 0, chosen = 0;
  int64_t inner = 0, shared_inner = 0;
  bool normalize = false;
  double balance = 0;  // The coefficient of the balance loss.

  bool operator==(const ExpertsConfig&) const = default;
};

struct LayerConfig {
  int64_t window = 0;
  float attention_scale = 1;
  bool sparse = false;  // Has experts in place of one MLP.

  bool operator==(const LayerConfig&) const = default;
};

// Every family is this one decoder, with other sizes, parts and names.
struct ModelConfig {
  std::string family;  // config.json's model_type.
  WeightNames names;
  int64_t vocab = 0, width = 0, inner = 0;
  int64_t heads = 0, key_heads = 0, head_dim = 0;
  int64_t max_positions = 0;
  std::vector<LayerConfig> layers;

  ops::NormKind norm = ops::NormKind::kRms;
  float eps = 0;
  ops::Nonlinearity activation = ops::Nonlinearity::kSilu;
  bool qkv_bias = false, attention_out_bias = false, mlp_bias = false;
  bool qk_norm = false;
  bool tied = false;
  RopeConfig rope;
  ExpertsConfig experts;

  float init_stddev = 0;
  float output_init_stddev = 0;  // Of the products that write to the residual stream.
  std::vector<int32_t> end_tokens;
  std::optional<int32_t> untrained_row;  // Transformers gives the pad token's look-up no gradient.

  bool learned_positions() const { return rope.frequencies.empty(); }
  // RoPE scaling stretches the positions that a model was trained on, which config.json may still
  // give.
  int64_t positions() const;
  int64_t sparse_layers() const;
  Weight embedding() const { return {names.body + names.embedding + ".weight", vocab, width}; }
  Weight head() const { return tied ? embedding() : Weight{names.head + ".weight", vocab, width}; }
  bool operator==(const ModelConfig&) const = default;
};

// Whether the same weights would give the same losses and gradients under both.
bool computes_alike(ModelConfig a, const ModelConfig& b);

// Refuses a family, or a setting that changes the arithmetic, which weft doesn't implement.
ModelConfig read_config(const Settings& json);

}  // namespace weft
