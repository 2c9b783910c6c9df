#include "pretrained/peft.h"

#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/parallel.h"
#include "model/settings.h"
#include "pretrained/model_files.h"

namespace weft {
namespace {

// The inverse of Lora::weight_name, for A. It is "" for any other name.
std::string module_of(std::string_view factor) {
  constexpr std::string_view kSuffix = ".lora_A.weight";
  if (!factor.starts_with(Lora::kPrefix) || !factor.ends_with(kSuffix)) return "";
  factor.remove_suffix(kSuffix.size());
  return std::string(factor.substr(std::min(factor.size(), Lora::kPrefix.size())));
}

// PiSSA, OLoRA and their like take their start out of the base's weights, and PEFT does so again
// when it loads one.
void require_plain_start(const Settings& json) {
  constexpr char kKey[] = "init_lora_weights";
  if (!json.has(kKey) || json.json().at(kKey).is_boolean()) return;
  const std::set<std::string> plain = {"gaussian", "eva", "orthogonal", "mica", "nora"};
  if (!plain.contains(json.text(kKey)))
    json.reject(kKey, "which changes the base model's weights. Merge the adapter with PEFT");
}

constexpr char kTokensKey[] = "trainable_token_indices";
constexpr int kKnownBaseVersion = 1;

std::string module_of_weight(const Weight& weight) {
  return weight.name.substr(0, weight.name.rfind('.'));
}

Json trained_tokens_json(const Lora& lora, const ModelConfig& config) {
  Json tables = Json::object();
  if (!lora.embedding_tokens.empty()) tables[config.names.embedding] = lora.embedding_tokens;
  if (!lora.head_tokens.empty()) tables[config.names.head] = lora.head_tokens;
  return tables.empty() ? Json() : tables;
}

// sum: fp32 [outputs, inputs]
void add_low_rank(const Tensor& sum, const Tensor& a, const Tensor& b, float scale) {
  parallel_for(sum.rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      for (int64_t i = 0; i < a.rows; ++i) {
        const float factor = scale * b.row<float>(r)[i];
        for (int64_t c = 0; c < sum.cols; ++c) sum.row<float>(r)[c] += factor * a.row<float>(i)[c];
      }
    }
  });
}

}  // namespace

std::string base_of(const Settings& json) {
  std::string base = json.text("base_model_name_or_path");
  std::error_code unreadable;
  if (!json.is_set("revision") || std::filesystem::exists(base, unreadable)) return base;
  return base + "@" + json.text("revision");
}

std::vector<std::string> adapted_modules(const std::vector<std::string>& names) {
  std::vector<std::string> modules;
  for (const std::string& name : names) {
    if (std::string module = module_of(name); !module.empty()) modules.push_back(std::move(module));
  }
  return modules;
}

std::set<std::string> adaptable_names(const ModelConfig& config) {
  std::set<std::string> names;
  for (const Weight& factor : list_weights(config, {.rank = 1}, true)) {
    const std::string module = module_of(factor.name);
    if (!module.empty()) names.insert(module.substr(module.rfind('.') + 1));
  }
  return names;
}

Lora read_lora(const Settings& json, const std::vector<std::string>& names) {
  if (json.text("peft_type") != "LORA") json.reject("peft_type", "and weft implements LORA");
  for (const char* key :
       {"use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias",
        "layer_replication", "target_parameters", "use_qalora", "alora_invocation_tokens",
        "arrow_config", "use_bdlora", "kasa_config", "monteclora_config"}) {
    if (json.is_set(key)) json.reject(key, "which weft lacks. Merge the adapter with PEFT");
  }
  require_plain_start(json);
  Lora lora{json.size("r"), json.number("lora_alpha"), json.flag("use_rslora", false),
            adapted_modules(names)};
  if (lora.targets.empty()) json.reject("peft_type", "and the adapter holds no LoRA weights");
  return lora;
}

void read_trained_tokens(const Settings& json, const ModelConfig& base, Lora& lora) {
  if (!json.is_set(kTokensKey)) return;
  if (json.json().at(kTokensKey).is_array()) {
    lora.embedding_tokens = json.integers(kTokensKey);
  } else {
    const Settings tables = json.section(kTokensKey);
    for (const auto& [module, ids] : tables.json().items()) {
      if (Lora::names(module, module_of_weight(base.embedding()))) {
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

std::optional<Settings> read_known_base(const Path& folder) {
  if (!std::filesystem::exists(folder / kKnownBaseFile)) return {};
  Settings known(folder / kKnownBaseFile);
  if (known.size("version") > kKnownBaseVersion) known.reject("version", "so use a newer weft");
  return known;
}

void write_known_base(const Path& folder, const Settings& config, const std::string& checksum) {
  write_json(folder / kKnownBaseFile,
             {{"version", kKnownBaseVersion}, {"weights", checksum}, {"config", config.json()}});
}

void write_adapter_config(const Path& folder, const std::string& base, const Lora& lora,
                          const std::vector<Weight>& factors, const ModelConfig& config) {
  // In a mixture, PEFT takes a bare gate_proj to mean the routed experts' too. In a wrapper,
  // it would adapt the vision tower's.
  const bool in_full = config.sparse_layers() > 0 || !config.wrapper.empty();
  std::set<std::string> targets;
  if (!in_full) targets.insert(lora.targets.begin(), lora.targets.end());
  for (const Weight& factor : factors) {
    const std::string module = module_of(factor.name);
    if (module.empty() || (!in_full && !lora.targets.empty())) continue;
    targets.insert(in_full ? module : module.substr(module.rfind('.') + 1));
  }
  const size_t at = Path(base).is_absolute() ? std::string::npos : base.find('@');
  write_json(folder / kAdapterConfigFile,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base.substr(0, at)},
              {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
              {"r", lora.rank},
              {"lora_alpha", lora.alpha == std::floor(lora.alpha) ? Json(std::llround(lora.alpha))
                                                                  : Json(lora.alpha)},
              {"lora_dropout", 0.0},
              {"use_rslora", lora.rank_stabilized},
              {"target_modules", targets},
              {kTokensKey, trained_tokens_json(lora, config)},
              {"fan_in_fan_out", config.transposed},
              {"bias", "none"},
              {"inference_mode", true}});
}

RegionSource merge_adapter(const RegionSource& source, const ModelConfig& config,
                           const Lora& lora) {
  RegionSource merged;
  for (const Weight& weight : list_weights(config, {}, false)) {
    const bool is_embedding = weight.name == config.embedding().name;
    merged.add(weight.whole(), [&source, &lora, weight, is_embedding] {
      const std::string module = module_of_weight(weight), rows = Lora::rows_name(weight.name);
      const std::string a = Lora::weight_name(module, 'A'), b = Lora::weight_name(module, 'B');
      const auto read = [&](const std::string& name, int64_t row_count, int64_t cols) {
        return source.read({name, 0, 0, row_count, cols}, DType::kF32);
      };
      Tensor sum = source.read(weight.whole(), DType::kF32);
      if (weight.is_vector() || !(source.has(a) || source.has(rows))) return sum;
      sum = converted(sum, DType::kF32);  // It may have been a view of the file.
      if (source.has(a)) {
        add_low_rank(sum, read(a, lora.rank, sum.cols), read(b, sum.rows, lora.rank), lora.scale());
        return sum;
      }
      const std::vector<int32_t>& ids = is_embedding ? lora.embedding_tokens : lora.head_tokens;
      const Tensor trained = read(rows, std::ssize(ids), sum.cols);
      for (int64_t i = 0; i < trained.rows; ++i)
        convert_on_host(trained.slice_rows(i, 1), sum.slice_rows(ids[i], 1));
      return sum;
    });
  }
  return merged;
}

}  // namespace weft
