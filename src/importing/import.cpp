#include "importing/import.h"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include "core/error.h"
#include "core/input.h"
#include "core/units.h"

namespace weft::importing {
namespace {

// Aliases can make a small file stand for a huge one, or for one without end.
constexpr int64_t kMostValues = 10000;

Json with_scalars_as_text(const YAML::Node& node, int depth, int64_t& count) {
  if (++count > kMostValues || depth > kMaxJsonDepth)
    refuse("it has more than {} values or {} levels, so it is no trainer's config.", kMostValues,
           kMaxJsonDepth);
  if (node.IsScalar()) return node.Scalar();
  Json all;
  for (const auto& item : node) {
    if (node.IsSequence()) {
      all.push_back(with_scalars_as_text(item, depth + 1, count));
      continue;
    }
    const std::string& key = item.first.Scalar();
    const Json value = with_scalars_as_text(item.second, depth + 1, count);
    if (all.contains(key) && all[key] != value)
      refuse("line {}: `{}` is set twice. Keep one.", item.first.Mark().line + 1, key);
    all[key] = value;
  }
  return all;
}

Imported translate(const Json& config) {
  Imported out;
  if (!config.is_object()) refuse("it should hold lines such as `learning_rate: 1e-4`.");
  Keys keys(config, out);
  if (keys.has("base_model")) {
    out.trainer = "Axolotl";
    from_axolotl(keys);
  } else if (!keys.has("model_name_or_path")) {
    refuse(
        "it has no `base_model`, as Axolotl's have, nor TRL's and LLaMA-Factory's "
        "`model_name_or_path`.");
  } else if (keys.has("stage") || keys.has("finetuning_type") || keys.has("template")) {
    out.trainer = "LLaMA-Factory";
    from_llama_factory(keys);
  } else {
    out.trainer = "TRL";
    from_trl(keys);
  }
  take_trainer_keys(keys);
  keys.finish();
  return out;
}

// On one line, and unable to end a comment.
std::string in_comment(const std::string& text) {
  const std::string quoted = Json(text).dump(-1, ' ', true, Json::error_handler_t::replace);
  return quoted.substr(1, quoted.size() - 2);
}

}  // namespace

Imported import_config(const Path& file) {
  const std::string text = read_text(file, kMiB);
  try {
    int64_t count = 0;
    return translate(with_scalars_as_text(YAML::Load(text), 0, count));
  } catch (const YAML::Exception& error) {
    refuse("{} line {}: {}.", file.string(), error.mark.line + 1, error.msg);
  } catch (const InputError& error) {
    refuse("{}: {}", file.string(), error.what());
  }
}

std::string as_yaml(const Imported& imported) {
  std::string text =
      fmt::format("# From a config of {}, for `weft train --config`.\n", imported.trainer);
  const auto add_remarks = [&](std::string_view heading, const std::vector<Remark>& remarks) {
    if (!remarks.empty()) text += fmt::format("#\n# {}:\n", heading);
    for (const auto& [key, remark] : remarks)
      text += fmt::format("#   {}: {}.\n", in_comment(key), in_comment(remark));
  };
  add_remarks("Left out, so this is another job", imported.unsupported);
  add_remarks("Done in another way", imported.differences);
  if (!imported.not_needed.empty())
    text += fmt::format("#\n# Not needed: {}.\n",
                        in_comment(fmt::format("{}", fmt::join(imported.not_needed, ", "))));

  YAML::Emitter yaml;
  yaml << YAML::BeginMap;
  for (const auto& [option, value] : imported.options.items()) {
    yaml << option;
    value.is_array() ? yaml << value.get<Words>() : yaml << value.get<std::string>();
  }
  yaml << YAML::EndMap;
  return fmt::format("{}\n{}\n", text, yaml.c_str());
}

}  // namespace weft::importing
