#pragma once

#include <map>
#include <set>

#include "model/layer_spec.h"
#include "ops/op.h"
#include "weights/parameter.h"

namespace weft {

// What a family's files call the modules outside its blocks.
struct ModelNames {
  std::string body = "model.";  // The prefix of all but the head. Some files leave it out.
  std::string embedding = "embed_tokens";
  std::string positions;
  std::string blocks = "layers";  // Followed by ".N.", and then by the block's own names.
  std::string final_norm = "norm";
  std::string head = "lm_head";

  bool operator==(const ModelNames&) const = default;
};

struct NormSpec {
  ops::NormKind kind = ops::NormKind::kRms;
  float eps = 0;
  float weight_offset = 0;  // The gain is this plus the stored weight.

  bool operator==(const NormSpec&) const = default;
};

// All that decides a model's arithmetic. Where two are equal, the same weights give the same losses
// and gradients.
struct Architecture {
  std::string family;  // The text model's model_type.
  ModelNames names;
  int64_t vocab = 0, width = 0;
  int64_t position_rows = 0;  // Of a table of learned positions.
  float embedding_scale = 1;
  float logit_cap = 0;  // Unless it is 0, logits become cap * tanh(logit / cap).
  // Before the layers, it makes side values from the embedded tokens. Its names begin with the
  // body's.
  std::optional<LayerSpec> prologue;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  float logit_scale = 1;
  bool tied = false;
  bool transposed = false;               // Files hold linear layers' matrices as [inputs, outputs].
  std::optional<int32_t> untrained_row;  // Transformers gives the pad token's look-up no gradient.
  std::optional<int32_t> sequence_start;  // For a model that predicts badly without its BOS.

  bool operator==(const Architecture&) const = default;
};

// How files hold a layer's E experts, each I wide, in a model that is H wide.
enum class ExpertLayout : uint8_t {
  kSeparate,     // A tensor for each matrix of each expert.
  kJoined,       // gate_up_proj [E, 2I, H] with the gate first, and down_proj [E, H, I].
  kAlternating,  // The transposes of those, in which gate and up alternate, as gpt-oss has them.
  kGranite,      // As kJoined, under the names input_linear and output_linear.
};

// Which of the blocks' matrices are held packed when they are frozen, and how.
struct Quantization {
  Packing packing;  // Of all of them, or if `weights` is set, of the first that it names.
  std::shared_ptr<const std::map<std::string, Packing>> weights;

  Packing of(const Weight& weight) const {
    if (!weights) return packing;
    const auto found = weights->find(weight.name);
    return found != weights->end() ? found->second : Packing();
  }
};

struct ModelConfig : Architecture {
  Quantization quantization;
  int64_t max_positions = 0;
  float init_stddev = 0;
  float output_init_stddev = 0;  // Of the matrices that write to the residual stream.
  std::vector<int32_t> end_tokens;
  std::string wrapper;  // The model_type of the multimodal model that this one is part of, if any.
  // How the family's class saves a model. Weft also reads the other ways.
  ExpertLayout expert_layout = ExpertLayout::kSeparate;
  std::optional<std::string> published_body;  // In place of names.body.
  int64_t short_positions = 0;                // RopeConfig::short_positions() of the layers.
  // A part of the weights' names, and what the class calls that module, if it has renamed one.
  std::pair<std::string, std::string> renamed_module;

  // `width` must have been set.
  template <class Spec>
  void add_layers(const Spec& spec, int64_t count = 1) {
    append(LayerSpec::of(spec), count);
  }

  template <class Spec>
  void set_prologue(const Spec& spec) {
    prologue = described(LayerSpec::of(spec));
  }

  // Where, in the RoPE tables, the positions of a sequence of this length begin.
  int64_t first_angle_row(int64_t length) const {
    return length > short_positions ? short_positions : 0;
  }
  // Those that are made before `layer`, and taken by it or a later one.
  std::vector<SideValue> sides_reaching(int64_t layer) const;
  bool learned_positions() const { return position_rows > 0; }
  // The most that a sequence should have, with any scaling of RoPE.
  int64_t positions() const;
  // Of the layers with experts, which all route alike.
  int64_t sparse_layers() const;
  Routing routing() const;
  Weight embedding() const { return {names.body + names.embedding + ".weight", vocab, width}; }
  Weight head() const { return tied ? embedding() : Weight{names.head + ".weight", vocab, width}; }

 private:
  LayerSpec described(LayerSpec layer) const;
  void append(const LayerSpec& layer, int64_t count);
};

inline bool computes_alike(const Architecture& a, const Architecture& b) { return a == b; }

// Refuses a family, or a setting that changes the arithmetic, which weft doesn't implement.
ModelConfig read_config(const Settings& file);

}  // namespace weft
