#include "pretrained/lora_targets.h"

#include "model/decoder.h"
#include "pretrained/model_files.h"

namespace weft {
namespace {

// `from` must be whole parts of the name, between its dots.
std::string with_part(const std::string& name, const std::string& from, const std::string& to) {
  std::string dotted = "." + name + ".";
  const size_t at = from.empty() ? std::string::npos : dotted.find("." + from + ".");
  if (at != std::string::npos) dotted.replace(at + 1, from.size(), to);
  return dotted.substr(1, dotted.size() - 2);
}

}  // namespace

std::vector<LoraTarget> lora_targets(const ModelConfig& config) {
  return Decoder(config, {.rank = 1}, {}, false).lora_targets();
}

std::vector<LoraTarget> adapted_targets(const ModelConfig& config, const Lora& lora) {
  if (lora.rank == 0) return {};
  std::vector<LoraTarget> targets = lora_targets(config);
  std::erase_if(targets, [&](const LoraTarget& target) { return !lora.adapts(target); });
  return targets;
}

std::string class_name(const ModelConfig& config, const std::string& name) {
  return with_part(name, config.renamed_module.first, config.renamed_module.second);
}

std::string own_name(const ModelConfig& config, const std::string& name) {
  if (name.starts_with(std::string(kWholeModel) + config.names.head))
    return name.substr(kWholeModel.size());
  std::string own = with_part(class_name(config, name), config.renamed_module.second,
                              config.renamed_module.first);
  for (const std::string_view body : kKnownBodies) {
    if (own.starts_with(body)) return config.names.body + own.substr(body.size());
  }
  return own;
}

// These routers hold a bare matrix. The others, such as Gemma 4's router.proj, are linear modules.
bool is_peft_parameter(const ModelConfig& config, const LoraTarget& target) {
  const std::string leaf = leaf_of(class_name(config, target.name));
  return target.kind == LoraTarget::Kind::kExperts ||
         (target.kind == LoraTarget::Kind::kOnRequest && (leaf == "gate" || leaf == "router"));
}

bool has_peft_parameters(const ModelConfig& config, const Lora& lora) {
  return std::ranges::any_of(adapted_targets(config, lora), [&](const LoraTarget& target) {
    return is_peft_parameter(config, target);
  });
}

std::set<std::string> weights_under(const ModelConfig& config, const std::string& module) {
  const std::string part = "." + own_name(config, module) + ".";
  std::set<std::string> names;
  for (const Weight& weight : list_weights(config, {}, false)) {
    if (("." + weight.name).find(part) != std::string::npos) names.insert(weight.name);
  }
  return names;
}

std::string why_not_saved(const ModelConfig& config, const Lora& lora) {
  if (lora.saved_weights.empty()) return "";
  for (const std::string& name : lora.saved_weights) {
    if (name.find(".experts.") != std::string::npos)
      return "routed experts can take adapters, but can't be saved whole beside them";
  }
  std::set<std::string> frozen = lora.saved_weights;
  for (const Weight& weight : list_weights(config, lora, true)) frozen.erase(weight.name);
  return frozen.empty() ? "" : fmt::format("`{}` can't be trained by itself", *frozen.begin());
}

}  // namespace weft
