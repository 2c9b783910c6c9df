#include "data/shape.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

using Names = std::vector<std::string>;

constexpr char kMedia[] = "media";

// Each field, then the other names that it goes by, best first.
const std::vector<Names> kFields = {
    {"messages", "conversations", "conversation"},
    {"prompt"},
    {"question", "query"},
    {"completion", "output", "response", "answer"},
    {"instruction"},
    {"input"},
    {"context"},
    {"history"},
    {"reasoning", "reasoning_content", "thinking"},
    {"system", "system_prompt"},
    {"tools", "functions"},
    {"chat_template_kwargs"},
    {"chosen", "chosen_response", "preferred_output"},
    {"rejected", "rejected_response", "rejected_messages", "non_preferred_output"},
    {"label", "kto_tag"},
    {"text"},
    {kMedia},  // No shape has it. It is here for `--columns media=`.
};

// The fields that can hold a prompt, best first, and those that are added to any prompt except
// `messages`.
const Names kPrompts = {"messages", "instruction", "prompt", "question"};
const Names kPromptParts = {"input", "context", "history"};
// The fields that belong to a conversation as a whole.
const Names kChatSettings = {"system", "tools", "chat_template_kwargs"};

Names joined(std::initializer_list<Names> lists) {
  Names all;
  for (const Names& names : lists) all.insert(all.end(), names.begin(), names.end());
  return all;
}

const Names kBesidePair = joined({kPrompts, kPromptParts, kChatSettings});
const Names kBesidePrompt = joined({kPromptParts, kChatSettings});
const Names kBesideReply = joined({kPromptParts, kChatSettings, {"reasoning", "label"}});

// The first that fits is taken.
const std::vector<Shape> kShapes = {
    {"preference pairs", DataKind::kPairs, {"chosen", "rejected"}, kBesidePair},
    {"preference pairs", DataKind::kPairs, {"messages", "rejected"}, kChatSettings},
    {"preference pairs", DataKind::kPairs, {"completion", "rejected"}, kBesidePair},
    {"conversations", DataKind::kExamples, {"messages"}, joined({kChatSettings, {"label"}})},
    {"instructions", DataKind::kExamples, {"instruction", "completion"}, kBesideReply},
    {"prompts and completions", DataKind::kExamples, {"prompt", "completion"}, kBesideReply},
    {"questions and answers", DataKind::kExamples, {"question", "completion"}, kBesideReply},
    {"inputs and outputs", DataKind::kExamples, {"input", "completion"}, kBesideReply},
    {"instructions", DataKind::kExamples, {"instruction"}, kBesidePrompt, true},
    {"prompts", DataKind::kExamples, {"prompt"}, kBesidePrompt, true},
    {"questions", DataKind::kExamples, {"question"}, kBesidePrompt, true},
    {"inputs", DataKind::kExamples, {"input"}, kBesidePrompt, true},
    {"text", DataKind::kStream, {"text"}, {}},
};

bool holds(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

const Names* field_called(const std::string& name) {
  const auto found = std::ranges::find_if(kFields, [&](const Names& n) { return holds(n, name); });
  return found == kFields.end() ? nullptr : &*found;
}

// SFT can learn any shape: a whole text, or the chosen reply of a pair. KTO takes a pair apart.
bool serves(const Shape& shape, std::optional<DataKind> kind) {
  if (kind == DataKind::kLabelled) return shape.kind != DataKind::kStream;
  return !kind || kind == DataKind::kExamples || kind == shape.kind;
}

std::string_view needs_of(std::optional<DataKind> kind, bool needs_replies) {
  if (!needs_replies)
    return "a prompt is in messages, question, instruction, prompt, input or text";
  if (kind == DataKind::kStream) return "pretraining needs text";
  if (kind == DataKind::kPairs) return "a pair needs chosen and rejected";
  if (kind == DataKind::kLabelled) return "KTO needs a prompt, a completion and a label";
  return "weft needs messages, question and answer, instruction and output, prompt and "
         "completion, chosen and rejected, or text";
}

// The messages that a prompt or a reply holds as JSON inside its string, as tables store them.
// Null if it is any other text, which includes a reply that merely writes out a conversation.
Json messages_inside(const Json& value, const std::string& field) {
  static const Names kHolders = {"prompt", "question", "completion", "chosen", "rejected"};
  if (!value.is_string() || !holds(kHolders, field)) return {};
  const auto& text = value.get_ref<const std::string&>();
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string::npos || (text[start] != '[' && text[start] != '{')) return {};
  for (const char* python : {"[{'role':", "[{'from':", "[{'content':"}) {
    if (text.substr(start).starts_with(python))
      refuse("{} holds messages as Python prints them. Write them with json.dumps.", field);
  }
  if (!Json::accept(text)) return {};
  Json parsed = parse_json(text, field);
  const Json list = parsed.is_array() ? parsed : Json::array({parsed});
  const auto speaker = [](const Json& message) {
    const bool speaks =
        message.contains("content") || message.contains("value") || message.contains("tool_calls");
    return speaks ? message.value("role", message.value("from", Json())) : Json();
  };
  const auto is_assistants = [&](const Json& m) {
    return speaker(m) == "assistant" || speaker(m) == "gpt";
  };
  const auto is_users = [&](const Json& m) {
    return speaker(m) == "user" || speaker(m) == "human";
  };
  if (list.empty() || !std::ranges::all_of(list, &Json::is_string, speaker)) return {};
  const bool fits = field == "completion"    ? is_assistants(list.front())
                    : holds(kPrompts, field) ? std::ranges::any_of(list, is_users)
                                             : is_assistants(list.back());
  return fits ? parsed : Json();
}

}  // namespace

std::string_view default_objective(DataKind kind) {
  constexpr std::string_view kNames[] = {"pretrain", "sft", "dpo", "kto", "grpo"};
  return kNames[static_cast<int>(kind)];
}

std::string folded(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of(" \t"), name.size()));
  std::string result(name.substr(0, name.find_last_not_of(" \t") + 1));
  for (char& letter : result) letter = std::tolower(static_cast<unsigned char>(letter));
  return result;
}

bool names_media(std::string_view name) {
  if (name.starts_with("input_")) name.remove_prefix(6);
  if (name.ends_with('s')) name.remove_suffix(1);
  for (const std::string_view ending : {"_url", "_path", "_file"}) {
    if (name.ends_with(ending)) name.remove_suffix(ending.size());
  }
  return name == "image" || name == "audio" || name == "video";
}

// An empty object counts, since it stands for a Parquet column that hasn't been read.
bool holds_media(std::string_view name, const Json& value) {
  return names_media(name) &&
         (value.is_object() || (value.is_array() && !value.empty()) ||
          (value.is_string() && !value.get<std::string_view>().empty() && value != "[]"));
}

Columns::Columns(const Names& renames, std::optional<DataKind> kind, bool chat, bool needs_replies)
    : kind_(kind), chat_(chat), needs_replies_(needs_replies) {
  for (const std::string& rename : renames) {
    const size_t equals = rename.find('=');
    const std::string spelling = folded(rename.substr(0, equals));
    const Names* field = field_called(spelling);
    if (field == nullptr || equals == std::string::npos) {
      Names fields;
      for (const Names& names : kFields) fields.push_back(names.front());
      refuse("--columns {}: write FIELD=COLUMN, where FIELD is one of {}.", rename,
             fmt::join(fields, ", "));
    }
    renames_[field->front()] = {spelling, folded(rename.substr(equals + 1))};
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
  for (const auto& [field, rename] : renames_) {
    if (!rename.column.empty() && !claim(field, rename.column)) return {};
  }
  for (const Names& spellings : kFields) {
    if (renames_.contains(spellings.front())) continue;
    for (const std::string& spelling : spellings) claim(spellings.front(), spelling);
  }

  for (const Shape& shape : kShapes) {
    if (shape.lacks_reply && needs_replies_) continue;
    const auto is_found = [&](const std::string& field) { return found.contains(field); };
    const auto is_unused = [&](const auto& entry) {
      return !holds(shape.required, entry.first) && !holds(shape.optional, entry.first);
    };
    const auto is_passed_over = [&](const auto& entry) {
      return !entry.second.column.empty() && is_unused(entry);
    };
    if (serves(shape, kind_) && std::ranges::all_of(shape.required, is_found) &&
        std::ranges::none_of(renames_, is_passed_over)) {
      std::erase_if(found, is_unused);
      Match match{&shape, std::move(found)};
      keep_one_prompt(match);
      return match;
    }
  }
  return {};
}

// A pair may have its prompt in several columns. One that --columns names comes first.
void Columns::keep_one_prompt(Match& match) const {
  Names prompts = kPrompts;
  std::erase_if(prompts,
                [&](const std::string& field) { return !match.column_of.contains(field); });
  std::ranges::stable_partition(prompts,
                                [&](const auto& field) { return renames_.contains(field); });
  if (prompts.empty()) return;
  for (size_t i = 1; i < prompts.size(); ++i) match.column_of.erase(prompts[i]);
  if (prompts[0] != "messages") return;
  for (const std::string& field : kPromptParts) match.column_of.erase(field);
}

// TRL joins the strings of its own columns as they are, and such a prompt is often formatted
// already. Under any other names they are a question and its answer.
bool Columns::is_raw(const Json& record, const Match& match) const {
  const bool has_prompt = match.column_of.contains("prompt");
  const bool is_pair = match.column_of.contains("rejected");
  if (chat_ || (is_pair ? !match.column_of.contains("chosen") : !has_prompt)) return false;
  return std::ranges::all_of(match.column_of, [&](const auto& entry) {
    const auto& [field, column] = entry;
    if (holds({"input", "context", "reasoning"}, field))
      return has_prompt && !renames_.contains(field);
    if (!holds({"prompt", "completion", "chosen", "rejected"}, field)) return field == "label";
    const std::string name =
        renames_.contains(field) ? renames_.at(field).spelling : folded(column);
    return (name == field || renames_.contains("prompt")) && !record[column].is_structured() &&
           messages_inside(record[column], field).is_null();
  });
}

Columns::Match Columns::match(const Json& record) const {
  if (!record.is_object()) refuse("the record is a JSON {}, not an object.", record.type_name());
  Names names;
  for (const auto& [name, value] : record.items()) {
    if (!value.is_null()) names.push_back(name);
  }
  if (std::optional<Match> found = match(names)) {
    // `system` and `tools` make a record a conversation, even in a row that leaves them blank.
    for (const auto& [name, value] : record.items()) {
      const Names* field = value.is_null() ? field_called(folded(name)) : nullptr;
      if (field != nullptr && holds({"system", "tools"}, field->front()) &&
          holds(found->shape->optional, field->front()) && !renames_.contains(field->front()))
        found->column_of.emplace(field->front(), name);
    }
    found->raw = is_raw(record, *found);
    if (found->raw) {
      for (const char* field : {"input", "context", "reasoning"}) found->column_of.erase(field);
    }
    return std::move(*found);
  }

  std::string has = to_json_line(names);
  if (has.size() > 200) has = has.substr(0, has.rfind(',', 200) + 1).substr(0, 201) + "...";
  for (const auto& [field, rename] : renames_) {
    if (!rename.column.empty() && std::ranges::find(names, rename.column, folded) == names.end()) {
      refuse("the record has {}, and not the {} that --columns names.", has, rename.column);
    }
  }
  refuse("the record has {}, and {}. Other names go in --columns, as in {}.", has,
         needs_of(kind_, needs_replies_),
         kind_ == DataKind::kStream ? "text=body" : "question=problem,answer=solution");
}

void Columns::require_no_media(const Json& record, const Match& match) const {
  if (renames_.contains(kMedia)) return;
  for (const auto& [name, value] : record.items()) {
    if (!holds_media(folded(name), value)) continue;
    const auto is_it = [&column = name](const auto& entry) { return entry.second == column; };
    if (std::ranges::any_of(match.column_of, is_it)) continue;
    refuse(
        "the record has the column {}, and weft trains on text alone, without images, audio or "
        "video. If the text makes sense without it, pass --columns media=.",
        to_json_line(name));
  }
}

bool Columns::might_use(const std::string& name) const {
  const std::string key = folded(name);
  return (key != kMedia && field_called(key) != nullptr) ||
         std::ranges::any_of(renames_,
                             [&](const auto& entry) { return entry.second.column == key; });
}

Json take_fields(Json record, const Columns::Match& match) {
  Json fields;
  for (const auto& [field, column] : match.column_of) {
    Json& value = record[column];
    if (Json messages = messages_inside(value, field); !messages.is_null())
      value = std::move(messages);
    fields[field] = value.is_null() ? Json("") : std::move(value);
  }
  // OpenAI's pairs have the conversation and its tools inside `input`.
  if (fields.contains("input") && fields["input"].contains("messages")) {
    const Json input = fields["input"];
    fields.erase("input");
    for (const char* field : {"messages", "tools"}) {
      if (input.contains(field)) fields[field] = input[field];
    }
  }
  if (match.raw) fields["raw"] = true;
  return fields;
}

std::optional<bool> truth_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number() && (value <= 0 || value == 1)) return value == 1;
  const std::string word = value.is_string() ? folded(value.get<std::string>()) : "";
  if (holds({"true", "yes", "on", "1", "1.0"}, word)) return true;
  if (holds({"false", "no", "off", "0", "0.0", "-1", "-1.0"}, word)) return false;
  return {};
}

std::string text_of(const Json& value, std::string_view field) {
  if (value.is_string()) return value;
  if (value.is_number() || value.is_boolean()) return value.dump();
  refuse("{} should be text, and is a JSON {}.", field, value.type_name());
}

}  // namespace weft
