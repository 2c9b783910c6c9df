#include "model/peft.h"

#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/parallel.h"
#include "formats/safetensors.h"
#include "model/settings.h"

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

std::string base_of(const Settings& json) {
  std::string base = json.text("base_model_name_or_path");
  std::error_code unreadable;
  if (!json.is_set("revision") || std::filesystem::exists(base, unreadable)) return base;
  return base + "@" + json.text("revision");
}

}  // namespace

AdapterConfig read_adapter_config(const Path& folder) {
  const Settings json(folder / kAdapterConfigFile);
  if (json.text("peft_type") != "LORA") json.reject("peft_type", "and weft implements LORA");
  for (const char* key : {"use_dora", "rank_pattern", "alpha_pattern", "modules_to_save",
                          "lora_bias", "layer_replication", "target_parameters",
                          "trainable_token_indices", "use_qalora", "alora_invocation_tokens",
                          "arrow_config", "use_bdlora", "kasa_config", "monteclora_config"}) {
    if (json.is_set(key)) json.reject(key, "which weft lacks. Merge the adapter with PEFT");
  }
  require_plain_start(json);
  AdapterConfig config{base_of(json),
                       {json.size("r"), json.number("lora_alpha"), json.flag("use_rslora", false)}};
  // The file says which modules are adapted, however the configuration chose them.
  for (const auto& entry : read_safetensors(folder / kAdapterWeightsFile)) {
    if (std::string module = module_of(entry.first); !module.empty()) {
      config.lora.targets.push_back(std::move(module));
    }
  }
  if (config.lora.targets.empty())
    refuse("{} holds no LoRA weights.", (folder / kAdapterWeightsFile).string());
  return config;
}

void write_adapter_config(const Path& folder, const std::string& base, const Lora& lora,
                          const std::vector<Weight>& factors, const ModelConfig& config) {
  // In a mixture, PEFT takes a bare gate_proj to mean the routed experts' too.
  const bool in_full = config.experts.count > 0;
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
              {"fan_in_fan_out", config.names.transposed},
              {"bias", "none"},
              {"inference_mode", true}});
}

RegionSource merge_adapter(const RegionSource& source, const std::vector<Weight>& weights,
                           const Lora& lora) {
  RegionSource merged;
  for (const Weight& weight : weights) {
    merged.add(weight.whole(), [&source, weight, rank = lora.rank,
                                scale = lora.rank > 0 ? lora.scale() : 0] {
      const std::string module = weight.name.substr(0, weight.name.rfind('.'));
      Tensor sum = source.read(weight.whole(), DType::kF32);
      if (weight.is_vector || !source.has(Lora::weight_name(module, 'A'))) return sum;
      sum = converted(sum, DType::kF32);  // It may have been a view of the file.
      const Tensor a =
          source.read({Lora::weight_name(module, 'A'), 0, 0, rank, sum.cols}, DType::kF32);
      const Tensor b =
          source.read({Lora::weight_name(module, 'B'), 0, 0, sum.rows, rank}, DType::kF32);
      parallel_for(sum.rows, 16, [&](int64_t begin, int64_t end) {
        for (int64_t r = begin; r < end; ++r) {
          for (int64_t i = 0; i < rank; ++i) {
            const float factor = scale * b.row<float>(r)[i];
            for (int64_t c = 0; c < sum.cols; ++c)
              sum.row<float>(r)[c] += factor * a.row<float>(i)[c];
          }
        }
      });
      return sum;
    });
  }
  return merged;
}

}  // namespace weft
