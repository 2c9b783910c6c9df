#include "data/shape.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

using Names = std::vector<std::string>;

// Each field, then the other names that it goes by, best first.
const std::vector<Names> kFields = {
    {"messages", "conversations", "conversation"},
    {"prompt", "question"},
    {"completion", "output", "response", "answer"},
    {"instruction"},
    {"input", "context"},
    {"history"},
    {"system", "system_prompt"},
    {"tools"},
    {"chosen"},
    {"rejected"},
    {"text"},
};

// The first that fits is taken.
const std::vector<Shape> kShapes = {
    {"preference pairs",
     Objective::kDpo,
     {"chosen", "rejected"},
     {"messages", "prompt", "instruction", "input", "history", "system", "tools"}},
    {"conversations", Objective::kSft, {"messages"}, {"system", "tools"}},
    {"instructions",
     Objective::kSft,
     {"instruction", "completion"},
     {"input", "history", "system", "tools"}},
    {"prompts and completions", Objective::kSft, {"prompt", "completion"}, {"system", "tools"}},
    {"text", Objective::kPretrain, {"text"}, {}},
};

bool holds(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

const Names* field_called(const std::string& name) {
  const auto found = std::ranges::find_if(kFields, [&](const Names& n) { return holds(n, name); });
  return found == kFields.end() ? nullptr : &*found;
}

// SFT can learn any shape: a whole text, or the chosen reply of a pair.
bool serves(const Shape& shape, std::optional<Objective> objective) {
  return !objective || objective == Objective::kSft || objective == shape.objective;
}

std::string_view needs_of(std::optional<Objective> objective) {
  if (objective == Objective::kPretrain) return "pretraining needs text";
  if (objective == Objective::kDpo) return "DPO needs chosen and rejected";
  return "weft needs messages, prompt and completion, instruction and output, chosen and "
         "rejected, or text";
}

}  // namespace

std::string_view name_of(Objective objective) {
  constexpr std::string_view kNames[] = {"pretrain", "sft", "dpo"};
  return kNames[static_cast<int>(objective)];
}

std::string folded(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of(" \t"), name.size()));
  std::string result(name.substr(0, name.find_last_not_of(" \t") + 1));
  for (char& letter : result) letter = std::tolower(static_cast<unsigned char>(letter));
  return result;
}

Columns::Columns(const Names& renames, std::optional<Objective> objective) : objective_(objective) {
  for (const std::string& rename : renames) {
    const size_t equals = rename.find('=');
    const Names* field = field_called(folded(rename.substr(0, equals)));
    if (field == nullptr || equals == std::string::npos) {
      Names fields;
      for (const Names& names : kFields) fields.push_back(names.front());
      refuse("--columns {}: write FIELD=COLUMN, where FIELD is one of {}.", rename,
             fmt::join(fields, ", "));
    }
    renames_[field->front()] = folded(rename.substr(equals + 1));
  }
}

std::optional<Columns::Match> Columns::match(const Names& names) const {
  Names keys(names.size());
  std::ranges::transform(names, keys.begin(), folded);
  std::map<std::string, std::string> found;
  const auto claim = [&](const std::string& field, const std::string& column) {
    const auto key = std::ranges::find(keys, column);
    if (key == keys.end()) return false;
    if (found.emplace(field, names[key - keys.begin()]).second) key->clear();
    return true;
  };
  for (const auto& [field, column] : renames_) {
    if (!claim(field, column)) return {};
  }
  for (const Names& spellings : kFields) {
    for (const std::string& spelling : spellings) claim(spellings.front(), spelling);
  }

  for (const Shape& shape : kShapes) {
    const auto is_found = [&](const std::string& field) { return found.contains(field); };
    const auto is_unused = [&](const auto& entry) {
      return !holds(shape.required, entry.first) && !holds(shape.optional, entry.first);
    };
    if (serves(shape, objective_) && std::ranges::all_of(shape.required, is_found) &&
        std::ranges::none_of(renames_, is_unused)) {
      std::erase_if(found, is_unused);
      return Match{&shape, std::move(found)};
    }
  }
  return {};
}

Columns::Match Columns::match(const Json& record) const {
  if (!record.is_object()) refuse("the record is a JSON {}, not an object.", record.type_name());
  Names names;
  for (const auto& [name, value] : record.items()) {
    if (!value.is_null()) names.push_back(name);
  }
  if (std::optional<Match> found = match(names)) {
    // These make a record a conversation, and so they do where one row leaves them blank.
    for (const auto& [name, value] : record.items()) {
      const Names* field = value.is_null() ? field_called(folded(name)) : nullptr;
      if (field != nullptr && holds({"system", "tools"}, field->front()) &&
          holds(found->shape->optional, field->front()))
        found->column_of.emplace(field->front(), name);
    }
    return std::move(*found);
  }

  std::string has = to_json_line(names);
  if (has.size() > 200) has = has.substr(0, has.rfind(',', 200) + 1).substr(0, 201) + "...";
  for (const auto& [field, column] : renames_) {
    if (std::ranges::find(names, column, folded) == names.end()) {
      refuse("the record has {}, and not the {} that --columns names.", has, column);
    }
  }
  refuse("the record has {}, and {}. Other names go in --columns, as in {}.", has,
         needs_of(objective_),
         objective_ == Objective::kPretrain ? "text=body" : "prompt=problem,completion=solution");
}

bool Columns::might_use(const std::string& name) const {
  const std::string key = folded(name);
  return field_called(key) != nullptr ||
         std::ranges::any_of(renames_, [&](const auto& rename) { return rename.second == key; });
}

Json take_fields(Json record, const Columns::Match& match) {
  Json fields;
  for (const auto& [field, column] : match.column_of)
    fields[field] = record[column].is_null() ? Json("") : std::move(record[column]);
  return fields;
}

std::string text_of(const Json& value, std::string_view field) {
  if (value.is_string()) return value;
  if (value.is_number() || value.is_boolean()) return value.dump();
  refuse("{} should be text, and is a JSON {}.", field, value.type_name());
}

}  // namespace weft
