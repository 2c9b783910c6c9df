#include "session/model_card.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/log.h"
#include "core/units.h"
#include "data/hub_dataset.h"
#include "data/mixture.h"
#include "formats/checksum.h"
#include "session/metrics.h"

namespace weft {
namespace {

constexpr char kCard[] = "README.md";
constexpr std::string_view kSeal = "<!-- Weft replaces this card only while it is unedited: ";
constexpr std::string_view kOfAdapter = "library_name: peft\n";
constexpr std::string_view kOfModel = "library_name: transformers\n";

std::string sealed(const std::string& text) {
  Checksum sum;
  sum.add(text);
  return fmt::format("{}{}{} -->\n", text, kSeal, hex(sum.value()));
}

// The card in `folder` without its seal, if weft wrote it just so.
std::optional<std::string> own_card(const Path& folder) {
  const Path path = folder / kCard;
  if (std::error_code absent; !is_regular_file(path, absent) || file_size(path) > kMiB) return {};
  const std::string all = read_file(path, kMiB), text = all.substr(0, all.rfind(kSeal));
  return sealed(text) == all ? std::optional(text) : std::nullopt;
}

void replace_card(const Path& folder, const std::string& text) {
  if (exists(symlink_status(folder / kCard)) && !own_card(folder))
    return note("{} is yours, so it stays in place of a new model card", (folder / kCard).string());
  write_file(folder / kCard, sealed(text));
}

// Text that stays text in a cell of Markdown's tables.
std::string cell(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == '`' || c == '|'; }, ' ');
  return "`" + text + "`";
}

bool is_local(const std::string& name) {
  std::error_code unreadable;
  return Path(name).is_absolute() || std::filesystem::exists(name, unreadable);
}

std::string last_part_of(const Path& path) {
  return (path / "").lexically_normal().parent_path().filename();
}

std::string shown_value(const std::string& key, const Json& value) {
  if (key == "data") {
    const DataSource source = parse_source(value);
    const bool is_on_hub = source.place.starts_with(HubDataset::kPrefix);
    return cell(is_on_hub ? source.place : last_part_of(source.place)) +
           (source.weight ? fmt::format(" (weight {})", *source.weight) : "");
  }
  if (value.is_number_float()) return fmt::format("{:.4g}", value.get<double>());
  if (!value.is_string()) return to_json_line(value);
  return cell((key == "model" || key == "teacher") && is_local(value) ? last_part_of(value)
                                                                      : value.get<std::string>());
}

std::string card_header(const Json& settings) {
  std::string text = fmt::format("---\n{}pipeline_tag: text-generation\ntags: [weft, {}]\n",
                                 settings["lora"] > 0 ? kOfAdapter : kOfModel,
                                 settings["objective"].get<std::string>());
  if (const std::string base = settings["model"];
      !is_local(base) && settings["from_scratch"] == false)
    text += fmt::format("base_model: {}\n", to_json_line(base.substr(0, base.find('@'))));
  std::set<std::string> datasets;
  for (const Json& given : settings["data"]) {
    if (const std::string place = parse_source(given).place; place.starts_with(HubDataset::kPrefix))
      datasets.insert(HubDataset::repository_in(place));
  }
  if (!datasets.empty()) text += fmt::format("datasets: {}\n", to_json_line(datasets));
  return text + "---\n";
}

std::string table_of_scores(const Json& first, const Json& metrics) {
  std::string text = fmt::format("| | At the start | After step {} |\n|---|---|---|\n",
                                 metrics["step"].get<int64_t>());
  for (const auto& [name, value] : metrics.items()) {
    const bool is_validation = name.starts_with("eval_");
    if (!value.is_number() || !(is_validation || name == "loss" || name == "reward")) continue;
    const Json before =
        first.value(is_validation ? std::string(kStartPrefix) + name : name, Json());
    const size_t slash = name.find('/');
    text += fmt::format(
        "| {} | {} | {} |\n",
        cell(slash == std::string::npos ? name : name.substr(0, slash + 1) + last_part_of(name)),
        before.is_number() ? shown_value(name, before) : "", shown_value(name, value));
  }
  return text;
}

std::string table_of_settings(const Json& settings) {
  std::string text = "| | |\n|---|---|\n";
  for (const auto& [key, value] : settings.items()) {
    std::vector<std::string> shown;
    for (const Json& each : value) {
      if (each != Json("") && each != false && each != "auto")
        shown.push_back(shown_value(key, each));
    }
    if (key != "version" && !shown.empty())
      text += fmt::format("| {} | {} |\n", key, fmt::join(shown, ", "));
  }
  return text;
}

}  // namespace

void write_model_card(const Path& folder, const Json& settings, const Json& first,
                      const Json& metrics) {
  replace_card(folder,
               fmt::format("{}\n# {}, trained with weft\n\n## Scores\n\nThose that begin with "
                           "`eval_` are on the validation data, and the others on one step's.\n\n{}"
                           "\n## Settings\n\n{}\n",
                           card_header(settings), shown_value("model", settings["model"]),
                           table_of_scores(first, metrics), table_of_settings(settings)));
}

void carry_model_card(const Path& from, const Path& to) {
  std::optional<std::string> text = own_card(from);
  if (!text) {
    if (own_card(to)) std::filesystem::remove(to / kCard);  // It described another model.
    return;
  }
  if (const size_t at = text->find(kOfAdapter); at != std::string::npos)
    text->replace(at, kOfAdapter.size(), kOfModel);
  replace_card(to, *text);
}

}  // namespace weft
