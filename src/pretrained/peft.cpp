#include "pretrained/peft.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "pretrained/lora_targets.h"
#include "text/pattern.h"

namespace weft {
namespace {

constexpr char kTokensKey[] = "trainable_token_indices";
constexpr int kKnownBaseVersion = 1;

// PiSSA, OLoRA and their like take their start out of the base's weights, and PEFT does so again
// when it loads one.
void require_plain_start(const Settings& json) {
  constexpr char kKey[] = "init_lora_weights";
  if (!json.has(kKey) || json.json().at(kKey).is_boolean()) return;
  const std::set<std::string> plain = {"gaussian", "eva", "orthogonal", "mica", "nora"};
  if (!plain.contains(json.text(kKey)))
    json.reject(kKey, "which changes the base model's weights. Merge the adapter with PEFT");
}

bool is_among(const std::vector<std::string>& targets, const ModelConfig& base,
              const std::string& name) {
  return std::ranges::any_of(targets, [&](const std::string& target) {
    return names_module(own_name(base, target), name);
  });
}

// rank_pattern or alpha_pattern. Its keys are regular expressions for the last parts of a name.
class Patterns {
 public:
  Patterns(const Settings& json, const char* key) : values_(json.section(key)) {
    for (const auto& [text, value] : values_.json().items()) {
      try {
        patterns_.emplace_back(text, TextPattern::regex(R"(^(.*\.)?()" + text + ")$"));
      } catch (const InputError&) {
        json.reject(key, fmt::format("and `{}` is no regular expression that weft reads", text));
      }
    }
  }

  // The first key that matches.
  std::optional<std::string> find(const std::string& name) const {
    for (const auto& [text, pattern] : patterns_) {
      bool matches = false;
      pattern.for_each_match(name, [&](ByteRange /*range*/) { matches = true; });
      if (matches) return text;
    }
    return {};
  }
  const Settings& values() const { return values_; }

 private:
  Settings values_;
  std::vector<std::pair<std::string, TextPattern>> patterns_;
};

bool has_separate_experts(const AdapterContents& contents, const LoraTarget& target) {
  return target.kind == LoraTarget::Kind::kExperts &&
         contents.contains(Lora::factor_name(target.expert_module(0), 'A'));
}

void read_sizes(const Settings& json, const AdapterContents& contents, const ModelConfig& base,
                Lora& lora) {
  const Patterns ranks(json, "rank_pattern"), alphas(json, "alpha_pattern");
  const Lora::Size usual{lora.rank, lora.alpha};
  const auto size_of = [&](const std::string& name) {
    const std::optional<std::string> rank = ranks.find(name), alpha = alphas.find(name);
    return Lora::Size{rank ? ranks.values().size(*rank) : usual.rank,
                      alpha ? alphas.values().number(*alpha) : usual.alpha};
  };
  // Gate's and up's adapters become one of twice the rank, with the same scale.
  const auto size_of_separate = [&](const LoraTarget& target) {
    const Lora::Size size = size_of(target.expert_module(0));
    const int64_t parts = std::ssize(target.expert_modules);
    for (int64_t i = 0; i < target.count_expert_modules(); ++i) {
      if (size_of(target.expert_module(i)) == size) continue;
      json.reject(json.is_set("rank_pattern") ? "rank_pattern" : "alpha_pattern",
                  "and weft needs a layer's experts to be alike. Merge the adapter with PEFT");
    }
    const auto times = static_cast<double>(parts);
    return Lora::Size{size.rank * parts,
                      size.alpha * (lora.rank_stabilized ? std::sqrt(times) : times)};
  };

  const std::vector<std::string> parameters = json.texts("target_parameters");
  for (const LoraTarget& target : adapted_targets(base, lora)) {
    const std::string weight = target.name + ".weight";
    const Lora::Size size =
        has_separate_experts(contents, target)
            ? size_of_separate(target)
            : size_of(class_name(base, is_among(parameters, base, weight) ? weight : target.name));
    if (size != usual) lora.sizes[target.name] = size;
  }
}

// Unless it is told to keep them tied, PEFT gives the embedding and the head a copy each.
void read_saved_modules(const Settings& json, const AdapterContents& contents, ModelConfig& base,
                        Lora& lora) {
  const bool was_tied = std::exchange(base.tied, false);
  for (const std::string& module : json.texts("modules_to_save")) {
    lora.saved_weights.merge(weights_under(base, module));
    // Before 0.22, PEFT matched any end of a name, so that "norm" saved input_layernorm too.
    for (const auto& [weight, rows] : contents) {
      const std::string owner = parent_of(weight);
      if (owner.ends_with(module) && !lora.saved_weights.contains(weight))
        lora.saved_weights.merge(weights_under(base, owner));
    }
  }
  const bool saves_table = lora.saves(base.embedding()) || lora.saves(base.head());
  if (was_tied && saves_table && json.flag("ensure_weight_tying", false)) {
    lora.saved_weights.erase(base.head().name);
    lora.saved_weights.insert(base.embedding().name);
    base.tied = true;
  }
  base.tied |= was_tied && !saves_table;
  if (const std::string why = why_not_saved(base, lora); !why.empty())
    json.reject("modules_to_save", fmt::format("and {}. Merge the adapter with PEFT", why));

  const auto rows_of = [&](const Weight& table) {
    return lora.saves(table) && contents.contains(table.name) ? contents.at(table.name)
                                                              : table.rows;
  };
  base.vocab = std::max(rows_of(base.embedding()), rows_of(base.head()));
}

void read_trained_tokens(const Settings& json, const ModelConfig& base, Lora& lora) {
  if (!json.is_set(kTokensKey)) return;
  if (json.json().at(kTokensKey).is_array()) {
    lora.embedding_tokens = json.integers(kTokensKey);
  } else {
    const Settings tables = json.section(kTokensKey);
    for (const auto& [module, ids] : tables.json().items()) {
      if (names_module(own_name(base, module), parent_of(base.embedding().name))) {
        lora.embedding_tokens = tables.integers(module);
      } else if (module == base.names.head) {
        lora.head_tokens = tables.integers(module);
      } else {
        tables.reject(module, "and that is neither the embedding nor the head");
      }
    }
  }
  if (base.tied && lora.head_tokens == lora.embedding_tokens) lora.head_tokens.clear();
  if (base.tied && !lora.head_tokens.empty())
    json.reject(kTokensKey, "which unties the head. Merge the adapter with PEFT");
  for (const auto* ids : {&lora.embedding_tokens, &lora.head_tokens}) {
    // New tokens follow the base's last one, and all of them have rows in the adapter.
    const auto unheld = [&](int32_t id) { return id < 0 || id >= base.vocab + std::ssize(*ids); };
    if (std::ranges::any_of(*ids, unheld))
      json.reject(kTokensKey, fmt::format("and the base has {} tokens", base.vocab));
  }
}

Json trained_tokens_json(const Lora& lora, const ModelConfig& config) {
  Json tables = Json::object();
  if (!lora.embedding_tokens.empty()) tables[config.names.embedding] = lora.embedding_tokens;
  if (!lora.head_tokens.empty()) tables[config.names.head] = lora.head_tokens;
  return tables.empty() ? Json() : tables;
}

Json number_json(double value) {
  return value == std::floor(value) ? Json(std::llround(value)) : Json(value);
}

std::string peft_name(const ModelConfig& config, const LoraTarget& target) {
  const bool is_matrix =
      is_peft_parameter(config, target) && target.kind != LoraTarget::Kind::kExperts;
  return class_name(config, is_matrix ? target.name + ".weight" : target.name);
}

// By the names' last parts, where those mean the same. In a mixture, PEFT takes a bare gate_proj to
// mean the routed experts' too. In a wrapper, it would adapt the vision tower's.
std::set<std::string> target_modules(const Lora& lora, const ModelConfig& config) {
  std::set<std::string> names, leaves, other_leaves;
  for (const LoraTarget& target : lora_targets(config)) {
    const bool is_module = lora.adapts(target) && !is_peft_parameter(config, target);
    (is_module ? leaves : other_leaves).insert(leaf_of(target.name));
    if (is_module) names.insert(peft_name(config, target));
  }
  const bool is_ambiguous =
      config.sparse_layers() > 0 || !config.wrapper.empty() ||
      std::ranges::any_of(leaves, [&](const auto& leaf) { return other_leaves.contains(leaf); });
  return is_ambiguous ? names : leaves;
}

Json saved_modules_json(const Lora& lora, const ModelConfig& config) {
  std::set<std::string> modules;
  for (const std::string& weight : lora.saved_weights)
    modules.insert(class_name(config, parent_of(weight)));
  if (config.tied && lora.saves(config.embedding())) modules.insert(config.names.head);
  Json outermost;
  for (const std::string& module : modules) {
    if (outermost.empty() || !module.starts_with(outermost.back().get<std::string>() + "."))
      outermost.push_back(module);
  }
  return outermost;
}

}  // namespace

void require_known_kind(const Settings& json) {
  if (json.text("peft_type") != "LORA") json.reject("peft_type", "and weft implements LORA");
  for (const char* key : {"lora_bias", "layer_replication", "use_qalora", "alora_invocation_tokens",
                          "arrow_config", "use_bdlora", "kasa_config", "monteclora_config"}) {
    if (json.is_set(key)) json.reject(key, "which weft lacks. Merge the adapter with PEFT");
  }
  require_plain_start(json);
}

std::string base_of(const Settings& json) {
  std::string base = json.text("base_model_name_or_path");
  std::error_code unreadable;
  if (!json.is_set("revision") || std::filesystem::exists(base, unreadable)) return base;
  return base + "@" + json.text("revision");
}

std::vector<std::string> adapted_modules(const AdapterContents& contents, const ModelConfig& base,
                                         const std::vector<std::string>& parameters) {
  const auto has = [&](const std::string& module) {
    return contents.contains(Lora::factor_name(module, 'A'));
  };
  std::vector<std::string> modules;
  for (const LoraTarget& target : lora_targets(base)) {
    const std::string experts = parent_of(target.name);
    const bool is_wrapped = target.kind == LoraTarget::Kind::kExperts && has(experts) &&
                            is_among(parameters, base, target.name);
    if (has(target.name) || is_wrapped || has_separate_experts(contents, target))
      modules.push_back(target.name);
  }
  return modules;
}

Lora read_lora(const Settings& json, const AdapterContents& contents, ModelConfig& base) {
  Lora lora{.rank = json.size("r"),
            .alpha = json.number("lora_alpha"),
            .rank_stabilized = json.flag("use_rslora", false),
            .targets = adapted_modules(contents, base, json.texts("target_parameters")),
            .dora = json.flag("use_dora", false),
            .dropout = json.number("lora_dropout", 0)};
  if (lora.targets.empty())
    json.reject("peft_type", "and the adapter holds no LoRA weights for this model's layers");
  if (lora.dropout >= 1) json.reject("lora_dropout", "and should be less than 1");
  // Only an adapter from Transformers 4 can have experts or a router with DoRA or dropout.
  if (has_peft_parameters(base, lora)) {
    if (lora.dora)
      json.reject("use_dora",
                  "which weft lacks on experts and routers. Merge the adapter with PEFT");
    lora.dropout = 0;
  }
  read_sizes(json, contents, base, lora);
  read_saved_modules(json, contents, base, lora);
  read_trained_tokens(json, base, lora);
  for (const auto* ids : {&lora.embedding_tokens, &lora.head_tokens}) {
    for (const int32_t id : *ids) base.vocab = std::max<int64_t>(base.vocab, id + 1);
  }
  return lora;
}

std::optional<Settings> read_known_base(const Path& folder) {
  if (!std::filesystem::exists(folder / kKnownBaseFile)) return {};
  Settings known(folder / kKnownBaseFile);
  if (known.size("version") > kKnownBaseVersion) known.reject("version", "so use a newer weft");
  return known;
}

Quantize rounding_of_base(const Settings& known_base) {
  for (const Quantize quantize : {Quantize::kNone, Quantize::kNf4, Quantize::kFp8}) {
    if (known_base.text("quantize", "none") == name_of(quantize)) return quantize;
  }
  known_base.reject("quantize", "so use a newer weft");
}

void write_known_base(const Path& folder, const Settings& config, const std::string& checksum,
                      Quantize quantize) {
  Json json = {{"version", kKnownBaseVersion}, {"weights", checksum}, {"config", config.json()}};
  if (quantize != Quantize::kNone) json["quantize"] = name_of(quantize);
  write_json(folder / kKnownBaseFile, json);
}

void write_adapter_config(const Path& folder, const std::string& base, const Lora& lora,
                          const ModelConfig& config) {
  Json parameters, ranks = Json::object(), alphas = Json::object();
  for (const LoraTarget& target : adapted_targets(config, lora)) {
    const std::string name = peft_name(config, target);
    const Lora::Size size = lora.size_of(target);
    if (is_peft_parameter(config, target)) parameters.push_back(name);
    if (size.rank != lora.rank) ranks[name] = size.rank;
    if (size.alpha != lora.alpha) alphas[name] = number_json(size.alpha);
  }
  const size_t at = Path(base).is_absolute() ? std::string::npos : base.find('@');
  Json json = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", base.substr(0, at)},
               {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
               {"r", lora.rank},
               {"lora_alpha", number_json(lora.alpha)},
               {"lora_dropout", lora.dropout},
               {"use_rslora", lora.rank_stabilized},
               {"use_dora", lora.dora},
               {"target_modules", target_modules(lora, config)},
               {"rank_pattern", ranks},
               {"alpha_pattern", alphas},
               {"modules_to_save", saved_modules_json(lora, config)},
               {kTokensKey, trained_tokens_json(lora, config)},
               {"fan_in_fan_out", config.transposed},
               {"bias", "none"},
               {"inference_mode", true}};
  // Older versions of PEFT warn of these keys.
  if (!parameters.empty()) json["target_parameters"] = parameters;
  if (config.tied && lora.saves(config.embedding())) json["ensure_weight_tying"] = true;
  write_json(folder / kAdapterConfigFile, json);
}

}  // namespace weft
