#pragma once

// A model as llama.cpp names and arranges it: the keys of its file, and how each tensor is made.

#include <set>

#include "core/error.h"
#include "formats/gguf.h"
#include "pretrained/gguf/values.h"
#include "pretrained/model_files.h"

namespace weft {

// What llama.cpp's code for one architecture fixes. A model that differs is refused.
struct GgufArchitecture {
  enum class Head : uint8_t { kMayBeTied, kAlwaysStored, kAlwaysTied };
  enum class RopeTables : uint8_t { kNone, kDivisors, kLongRope };
  // Which layers may have a sliding window: none, all but every n-th, or any.
  enum class Windows : uint8_t { kNone, kPeriodic, kListed };

  std::string name;
  ops::Nonlinearity activation = ops::Nonlinearity::kSilu;
  std::string mlp_norm = "ffn_norm", final_norm = "output_norm";
  Head head = Head::kMayBeTied;
  bool has_biases = false;          // In attention and in MLPs.
  bool heads_fill_width = false;    // Together, the query heads are as wide as the model.
  bool has_own_scale = false;       // Of attention's scores, so the family states or checks it.
  bool rotates_neighbours = false;  // And not feature i with feature i + half.
  RopeTables rope_tables = RopeTables::kNone;
  Windows windows = Windows::kNone;
  bool windows_have_own_rope = false;  // Which is never scaled.
  bool joins_gate_and_up = false;      // In its experts, and in MLPs that are stored so.
  bool normalizes_softmax_routing = true;
  bool has_leading_dense_layers = false;  // Before those with experts.
  bool has_sizes_by_layer = false;  // KV heads and intermediate sizes, 0 where there are none.
};

class GgufModel;

// One layer of a GgufModel. The names of its tensors and of its weights are given without prefixes.
struct GgufLayer {
  // What the keys of the whole model are made from.
  struct Sizes {
    int64_t kv_heads = 0, window = 0;
    int64_t mlp = 0, expert = 0;  // Intermediate sizes.
  };

  template <class Block>
  bool is() const {
    return spec.as<Block>() != nullptr;
  }
  template <class Block>
  const Block& as() const {
    if (!is<Block>()) fail("layer {} is not of the kind that its family has.", index);
    return *spec.as<Block>();
  }

  bool has(const std::string& weight_name) const;
  GgufValues weight(const std::string& name) const;
  void add(const std::string& name, GgufValues values) const;
  // The module's weight, and its bias if it has one. With `outputs`, only those of them.
  void add_module(const std::string& name, const std::string& module,
                  const Indices& outputs = {}) const;
  // llama.cpp stores the gain itself, where some families store one less.
  void add_norm(const std::string& name, const std::string& module) const;

  GgufModel& model;
  const LayerSpec& spec;
  Sizes& sizes;
  int64_t index;
  std::string prefix, weights_prefix;
};

class GgufModel {
 public:
  GgufModel(const ModelFiles& files, GgufArchitecture given);

  std::vector<GgufLayer> layers();
  // Adds what is outside the layers, and what is known only once they have all been added.
  void finish();

  // Refuses the model because llama.cpp's architecture "has no `what`", unless it `holds`.
  void require(bool holds, std::string_view what) const;
  // The key follows the architecture's name. Layers may set it again, to the same value.
  void set(const std::string& key, const GgufValue& value);
  void set_count(const std::string& key, int64_t count) { set(key, static_cast<uint32_t>(count)); }
  // Sets it to n, where all layers but every n-th are `of_other_kind` than full attention.
  void set_period(const std::string& key, const std::vector<bool>& of_other_kind);

  bool has(const std::string& weight_name) const { return weights_.contains(weight_name); }
  GgufValues weight(const std::string& name);
  // A tensor that layers share is added once.
  void add(const std::string& name, GgufValues values);
  void add_norm(const std::string& name, const std::string& module);

  const GgufMetadata& metadata() const { return metadata_; }
  const std::vector<std::pair<std::string, GgufValues>>& tensors() const { return tensors_; }

  const ModelConfig& config;
  GgufArchitecture architecture;

 private:
  void set_sizes();
  void set_windows();

  Path path_;
  std::map<std::string, Weight> weights_;
  std::set<std::string> used_weights_, tensor_names_;
  std::vector<GgufLayer::Sizes> sizes_;
  GgufMetadata metadata_;
  std::vector<std::pair<std::string, GgufValues>> tensors_;
};

}  // namespace weft
