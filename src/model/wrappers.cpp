#include "model/wrappers.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace weft {
namespace {

constexpr char kTextKey[] = "text_config";
constexpr char kTieKey[] = "tie_word_embeddings";

// A text model's own config.json always gives its sizes. A wrapper's may leave out those that are
// the class's defaults, as Gemma 3's published files do.
Json class_defaults(const std::string& family) {
  const auto sizes = [](int vocab, int width, int intermediate, int layers, int heads) {
    return Json{{"vocab_size", vocab},
                {"hidden_size", width},
                {"intermediate_size", intermediate},
                {"num_hidden_layers", layers},
                {"num_attention_heads", heads}};
  };
  const auto with = [](Json json, const Json& more) {
    json.update(more);
    return json;
  };
  const Json gemma = {{"eos_token_id", 1}, {kTieKey, true}}, mistral = {{"eos_token_id", 2}};
  if (family == "gemma3_text") return with(sizes(262208, 2304, 9216, 26, 8), gemma);
  if (family.starts_with("gemma4")) return with(sizes(262144, 2304, 9216, 30, 8), gemma);
  if (family == "mistral") return with(sizes(32000, 4096, 14336, 32, 32), mistral);
  if (family == "ministral3") return with(sizes(131072, 4096, 14336, 34, 32), mistral);
  if (family == "qwen3_5_text") return sizes(248320, 4096, 12288, 32, 16);
  if (family != "qwen3_5_moe_text") return Json::object();
  return {{"vocab_size", 248320},     {"hidden_size", 2048},
          {"num_hidden_layers", 40},  {"num_attention_heads", 16},
          {"num_experts", 256},       {"moe_intermediate_size", 512},
          {"num_experts_per_tok", 8}, {"shared_expert_intermediate_size", 512}};
}

// text_config, with its class's defaults.
Settings inner_settings(const Settings& json, const Wrapper& wrapper) {
  if (!json.has(kTextKey)) json.reject(kTextKey, "and this model needs it");
  const Settings given = json.section(kTextKey);
  std::string family(wrapper.family);
  if (wrapper.takes_any_family) family = given.text("model_type", family);
  Json all = class_defaults(family);
  all.update(given.json());
  all["model_type"] = family;
  return given.with(all);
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
