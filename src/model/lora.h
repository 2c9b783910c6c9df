#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "weights/parameter.h"

namespace weft {

// As PEFT matches modules: by the whole name, or by its last parts.
inline bool names_module(const std::string& target, const std::string& module) {
  return module.ends_with(target) &&
         (module.size() == target.size() || module[module.size() - target.size() - 1] == '.');
}
// Of a module or a weight: its name without the last part, and that part.
inline std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }
inline std::string leaf_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

// What can take an adapter: a linear module, or one projection of all of a layer's routed experts.
struct LoraTarget {
  enum class Kind : uint8_t {
    kUsual,      // Among "all".
    kOnRequest,  // Adapted only if it is named, as a router is.
    kExperts,    // The same. Each expert has its own A and B, and its gate and up share them.
  };

  std::string name;  // The experts' is as Transformers joins them: "...mlp.experts.gate_up_proj".
  Kind kind = Kind::kUsual;
  int64_t inputs = 0, outputs = 0;  // Of each expert.
  int64_t experts = 1;
  std::vector<std::string> expert_modules;  // Whose outputs those are, such as gate_proj, up_proj.

  // All the experts' modules, counted expert after expert.
  int64_t count_expert_modules() const { return experts * std::ssize(expert_modules); }
  std::string expert_module(size_t i) const {
    const size_t parts = expert_modules.size();
    return parent_of(name) + "." + std::to_string(i / parts) + "." + expert_modules[i % parts];
  }

  // A bare down_proj doesn't mean the experts'. They are "experts", or "experts.down_proj".
  bool is_named_by(const std::string& target) const {
    if (target == "all") return kind == Kind::kUsual;
    if (kind != Kind::kExperts) return names_module(target, name);
    return names_module(target, parent_of(name)) ||
           (target != leaf_of(name) && names_module(target, name));
  }
};

// Low-rank adapters: y = x Wᵀ + scale · (x Aᵀ) Bᵀ, with the rest of the model frozen.
struct Lora {
  struct Size {
    int64_t rank;
    double alpha;

    bool operator==(const Size&) const = default;
  };

  int64_t rank = 0;  // 0 is no adapter.
  double alpha = 0;
  bool rank_stabilized = false;
  std::vector<std::string> targets;  // None is the same as "all".
  // The ids whose rows are trained too, in place of the frozen ones. A tied head has none: it
  // shares the embedding's.
  std::vector<int32_t> embedding_tokens, head_tokens;
  std::map<std::string, Size> sizes;  // Of the targets that have their own, by their whole names.
  // The model's own weights that are trained too, and saved with the adapter: modules_to_save.
  std::set<std::string> saved_weights;
  bool dora = false;
  double dropout = 0;  // Of each adapter's input, in training.
  // In generation, this many adapters may share the ranks equally, and each token has one of them.
  int64_t stacked = 0;

  bool saves(const Weight& weight) const { return saved_weights.contains(weight.name); }
  bool adapts(const LoraTarget& module) const {
    if (rank == 0 || saved_weights.contains(module.name + ".weight")) return false;
    if (targets.empty()) return module.kind == LoraTarget::Kind::kUsual;
    return std::ranges::any_of(targets, [&](const auto& name) { return module.is_named_by(name); });
  }
  Size size_of(const LoraTarget& module) const {
    const auto own = sizes.find(module.name);
    return own != sizes.end() ? own->second : Size{rank, alpha};
  }
  float scale_of(const LoraTarget& module) const {
    const Size size = size_of(module);
    const auto divisor = static_cast<double>(size.rank);
    return static_cast<float>(size.alpha / (rank_stabilized ? std::sqrt(divisor) : divisor));
  }

  // An adapter's weights, with the experts one below another. Those of a linear module have these
  // names and shapes in PEFT's files too.
  static constexpr std::string_view kPrefix = "base_model.model.";
  static std::string factor_name(const std::string& module, char factor) {
    return std::string(kPrefix) + module + ".lora_" + factor + ".weight";
  }
  Weight a_of(const LoraTarget& module) const {
    return {factor_name(module.name, 'A'), module.experts * size_of(module).rank, module.inputs};
  }
  Weight b_of(const LoraTarget& module) const {
    return {factor_name(module.name, 'B'), module.experts * module.outputs, size_of(module).rank};
  }
  // They change by less than bf16's steps, and must start as the rows' norms exactly.
  static Weight magnitudes_of(const LoraTarget& module) {
    return {std::string(kPrefix) + module.name + ".lora_magnitude_vector", 1, module.outputs,
            Weight::Form::kVector, true};
  }
  // Of the trained rows of `table`, the embedding's or the head's weight.
  static std::string rows_name(const std::string& table) {
    return std::string(kPrefix) + parent_of(table) + ".token_adapter.trainable_tokens_delta";
  }
};

}  // namespace weft
