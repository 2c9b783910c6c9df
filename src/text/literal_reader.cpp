#include "text/literal_reader.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "text/call_format.h"

namespace weft {
namespace {

bool is_among(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

// Each function appends the JSON for what it reads to `json`, which is checked afterwards.
struct LiteralReader {
  TextCursor& cursor;
  std::string json;

  bool value(int depth) {
    if (depth >= kMaxJsonDepth) return false;
    if (cursor.take("[")) return items("[", "]", [&] { return value(depth + 1); });
    if (cursor.take("{")) return items("{", "}", [&] { return key() && value(depth + 1); });
    if (at_string()) return string();
    const std::string_view word = read_bare_word(cursor);
    json += word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
    return !word.empty() && (word.size() <= 5 || is_among(word[0], "-0123456789"));
  }

  template <class Item>
  bool items(std::string_view open, std::string_view close, const Item& item) {
    json += open;
    for (bool is_first = true; !cursor.take(close); is_first = false) {
      if (!is_first && !cursor.take(",")) return false;
      if (!is_first) json += ", ";
      if (!item()) return false;
    }
    json += close;
    return true;
  }

  bool key() {
    if (at_string()) {
      if (!string()) return false;
    } else {
      // Gemma's keys have no quotes, and may have spaces.
      const size_t start = cursor.at;
      while (!cursor.at_end() && !is_among(cursor.peek(), ":,{}\n")) ++cursor.at;
      json += json_quoted(cursor.since(start));
    }
    json += ": ";
    return cursor.take(":");
  }

  bool at_string() {
    cursor.skip_blanks();
    return is_among(cursor.peek(), "\"'<");
  }

  bool string() {
    if (cursor.peek() != '<') return quoted_string();
    if (!cursor.take_exactly(kGemmaQuote)) return false;
    const size_t start = cursor.at;
    if (!cursor.seek(kGemmaQuote)) return false;
    json += json_quoted(cursor.since(start));
    return cursor.take_exactly(kGemmaQuote);
  }

  bool quoted_string() {
    const char quote = cursor.text[cursor.at++];
    json += '"';
    while (!cursor.at_end()) {
      const char letter = cursor.text[cursor.at++];
      if (letter == quote && is_value_over()) {
        json += '"';
        return true;
      }
      if (letter == '\\') {
        escape();
      } else if (letter == '"' || static_cast<unsigned char>(letter) < ' ') {
        const std::string quoted = json_quoted({&letter, 1});
        json.append(quoted, 1, quoted.size() - 2);
      } else {
        json += letter;
      }
    }
    return false;
  }

  // Some of LFM2's templates escape nothing, so a quote in the middle of a word is part of it.
  bool is_value_over() {
    const size_t start = cursor.at;
    cursor.skip_blanks();
    const bool is_over = cursor.at_end() || is_among(cursor.peek(), ",:)]}");
    cursor.at = start;
    return is_over;
  }

  // As in Python, a backslash that begins no escape stands for itself.
  void escape() {
    const char letter = cursor.peek();
    if (!is_among(letter, R"("\/bfnrtu'x)")) {
      json += R"(\\)";
      return;
    }
    ++cursor.at;
    json += letter == '\'' ? "'" : letter == 'x' ? R"(\u00)" : fmt::format("\\{}", letter);
  }
};

}  // namespace

std::optional<std::string> read_literal(TextCursor& cursor) {
  LiteralReader reader{cursor};
  if (!reader.value(0) || !Json::accept(reader.json)) return {};
  return std::move(reader.json);
}

std::string_view read_bare_word(TextCursor& cursor) {
  cursor.skip_blanks();
  const size_t start = cursor.at;
  while (cursor.peek() != '\0' && !is_among(cursor.peek(), " \t\r\n,:=()[]{}<>\"'")) ++cursor.at;
  return cursor.since(start);
}

std::string json_quoted(std::string_view text) { return to_json_line(text); }

}  // namespace weft
