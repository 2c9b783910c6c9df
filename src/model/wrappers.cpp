#include "model/wrappers.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace weft {
namespace {

constexpr char kTextKey[] = "text_config";
constexpr char kTieKey[] = "tie_word_embeddings";

// A text model's own config.json always gives its sizes. A wrapper's may leave out those that are
// the class's defaults, as Gemma 3's published files do.
constexpr std::pair<std::string_view, std::string_view> kClassDefaults[] = {
    {"gemma3_text", R"({"architectures": ["Gemma3ForCausalLM"], "vocab_size": 262208,
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "eos_token_id": 1, "tie_word_embeddings": true})"},
    {"gemma4_text", R"({"architectures": ["Gemma4ForCausalLM"], "vocab_size": 262144,
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "eos_token_id": 1, "tie_word_embeddings": true})"},
    {"gemma4_unified_text", R"({"architectures": ["Gemma4UnifiedForCausalLM"], "vocab_size": 262144,
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "eos_token_id": 1, "tie_word_embeddings": true})"},
    {"ministral3", R"({"architectures": ["Ministral3ForCausalLM"], "vocab_size": 131072,
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 34,
        "num_attention_heads": 32, "eos_token_id": 2})"},
    {"mistral", R"({"architectures": ["MistralForCausalLM"], "vocab_size": 32000,
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "eos_token_id": 2})"},
    {"qwen3_5_text", R"({"architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320,
        "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
        "num_attention_heads": 16})"},
    {"qwen3_5_moe_text", R"({"architectures": ["Qwen3_5MoeForCausalLM"], "vocab_size": 248320,
        "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16})"},
};

// text_config, with its class's defaults.
Settings inner_settings(const Settings& json, const Wrapper& wrapper) {
  if (!json.has(kTextKey)) json.reject(kTextKey, "and this model needs it");
  const Settings given = json.section(kTextKey);
  std::string family(wrapper.family);
  if (wrapper.takes_any_family) family = given.text("model_type", family);
  Settings inner = given.with({{"model_type", family}});
  for (const auto& [name, defaults] : kClassDefaults) {
    if (name == family) inner = inner.with_defaults(defaults);
  }
  return inner;
}

}  // namespace

const Wrapper* wrapper_of(const Settings& json) {
  const Wrapper* wrapper =
      std::ranges::find(kWrappers, json.text("model_type", ""), &Wrapper::name);
  return wrapper != std::end(kWrappers) ? wrapper : nullptr;
}

Settings text_settings(const Settings& json) {
  const Wrapper* wrapper = wrapper_of(json);
  if (wrapper == nullptr) return json;
  // The head is the wrapper's, and generation asks the wrapper first for its tokens.
  Json outer = Json::object();
  if (json.has(kTieKey)) outer[kTieKey] = json.flag(kTieKey, false);
  if (json.has("eos_token_id")) outer["eos_token_id"] = json.integers("eos_token_id");
  if (wrapper->name == "gemma3") outer["final_logit_softcapping"] = nullptr;  // Its head has none.
  return inner_settings(json, *wrapper).with(outer);
}

bool files_decide_tying(const Settings& json) {
  const Wrapper* wrapper = wrapper_of(json);
  return wrapper != nullptr && json.flag(kTieKey, wrapper->ties) &&
         !inner_settings(json, *wrapper).flag(kTieKey, false);
}

Settings with_text_setting(const Settings& json, const std::string& key, const Json& value) {
  const Json change = {{key, value}};
  if (wrapper_of(json) == nullptr) return json.with(change);
  // Some wrappers repeat a setting at their own level.
  const Settings outer = json.has(key) ? json.with(change) : json;
  return outer.with({{kTextKey, json.section(kTextKey).with(change).json()}});
}

}  // namespace weft
