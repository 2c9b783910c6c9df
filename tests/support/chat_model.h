#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/units.h"
#include "support/testing.h"
#include "text/conversation.h"
#include "text/pattern.h"
#include "text/reply_format.h"
#include "text/token_table.h"

namespace weft::test {

// The source of a real model's template, from the copies that TRL has. It is empty if the Python
// tests' packages aren't installed.
inline std::string published_template(const std::string& name) {
  const auto variable = [](const char* key, const Path& otherwise) {
    const char* value = std::getenv(key);
    return value != nullptr ? Path(value) : otherwise;
  };
  const Path cache = variable("XDG_CACHE_HOME", variable("HOME", "") / ".cache");
  std::error_code ignored;
  for (const Path& python : std::filesystem::directory_iterator(
           variable("WEFT_TOOLS", cache / "weft") / "venv/lib", ignored)) {
    const Path file = python / "site-packages/trl/chat_templates" / (name + ".jinja");
    if (std::filesystem::exists(file)) return read_file(file, kMiB);
  }
  return "";
}

// A template, or the default if its source is empty, with a tokenizer that has the 256 bytes,
// <|endoftext|>, `words`, and the template's markers as special tokens.
struct ChatModel {
  static constexpr int32_t kEnd = 256;

  explicit ChatModel(const std::string& source, const std::set<std::string>& words = {})
      : tokenizer(write_files(folder, source, words)),
        chat(ChatTemplate::load(folder.path(), tokenizer)) {}

  static Tokenizer write_files(const TempFolder& folder, const std::string& source,
                               const std::set<std::string>& words) {
    write_byte_tokenizer(folder.path());
    if (!source.empty()) folder.write("chat_template.jinja", source);
    Json json = read_json_object(folder.path() / "tokenizer.json");
    int32_t id = kEnd;
    json["model"]["vocab"]["<|endoftext|>"] = id;
    for (const std::string& word : words) {
      if (word.size() > 1) json["model"]["vocab"][spell_bytes(word)] = ++id;
    }
    std::set<std::string> markers;
    TextPattern::regex(R"(<[|｜]/?[\w▁"]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>)")
        .for_each_match(source,
                        [&](ByteRange at) { markers.emplace(source, at.begin, at.size()); });
    markers.erase("<|endoftext|>");
    for (const std::string& marker : markers) {
      Json token = json["added_tokens"][0];
      token.update({{"content", marker}, {"id", ++id}});
      json["added_tokens"].push_back(token);
    }
    write_json(folder.path() / "tokenizer.json", json);
    return Tokenizer::load(folder.path());
  }

  ReplyFormat format(const Json& tools, const Json& arguments = {}) const {
    const Conversation asked{Json::array({question}), tools, arguments};
    return ReplyFormat::of(chat, asked, chat.prompt(asked));
  }

  // The tokens that a model is trained to generate for `turn`, without the end token.
  std::vector<int32_t> reply(const Json& turn, const Json& tools,
                             const Json& arguments = {}) const {
    const ChatTemplate::Tokens lesson =
        chat.lessons({Json::array({question, turn}), tools, arguments, {false, true}}, false)
            .sequences.at(0);
    std::vector<int32_t> ids;
    for (size_t i = 0; i < lesson.ids.size(); ++i) {
      if (lesson.learned[i] != 0) ids.push_back(lesson.ids[i]);
    }
    ids.erase(std::ranges::find_first_of(ids, chat.end_of_turn_ids()), ids.end());
    return ids;
  }

  const Json question = {{"role", "user"}, {"content", "Where?"}};
  TempFolder folder;
  Tokenizer tokenizer;
  ChatTemplate chat;
};

}  // namespace weft::test
