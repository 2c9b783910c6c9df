#include "text/jinja/printing.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "text/jinja/operators.h"
#include "text/utf8.h"

namespace weft::jinja {
namespace {

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// Writes `text` in quotes. escape(letter) is asked about all but printable ASCII, and gives an
// empty string for a letter that stays.
template <class Escape>
void write_quoted(const Text& text, char quote, const Escape& escape, Text& out) {
  const std::string& bytes = text.bytes();
  out.append(std::string(1, quote));
  size_t done = 0;
  for (size_t at = 0; at < bytes.size(); at = utf8::next(bytes, at)) {
    const char byte = bytes[at];
    if (byte >= ' ' && byte <= '~' && byte != quote && byte != '\\') continue;
    const std::string escaped = byte == quote || byte == '\\' ? std::string{'\\', byte}
                                : byte == '\n'                ? "\\n"
                                : byte == '\r'                ? "\\r"
                                : byte == '\t'                ? "\\t"
                                                              : escape(utf8::char_at(bytes, at));
    if (escaped.empty()) continue;
    out.append(text, done, at);
    out.append(escaped, text.tags_at(at));
    done = utf8::next(bytes, at);
  }
  out.append(text, done);
  out.append(std::string(1, quote));
}

// As Python's repr().
void represent(const Value& value, Text& out) {
  if (value.is<Undefined>()) return out.append("Undefined");
  if (!value.is<Text>()) return print(value, out);
  const auto escape = [](char32_t letter) -> std::string {
    const char kind = utf8::category(letter)[0];
    const uint32_t code = letter;
    if (kind != 'C' && kind != 'Z') return "";
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  };
  const std::string& bytes = value.text().bytes();
  const bool wants_double = bytes.find('\'') != bytes.npos && bytes.find('"') == bytes.npos;
  write_quoted(value.text(), wants_double ? '"' : '\'', escape, out);
}

struct JsonWriter {
  bool ascii_only;
  bool sort_keys;
  std::optional<Text> indent;
  Text comma{", "};
  Text colon{": "};
  Text out;

  std::string escape(uint32_t code) const {
    if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
    if (code >= ' ' && !ascii_only) return "";
    if (code < 0x10000) return fmt::format("\\u{:04x}", code);
    return escape(0xD7C0 + (code >> 10)) + escape(0xDC00 + (code & 0x3FF));
  }

  void break_line(int depth) {
    if (!indent) return;
    out.append("\n");
    for (int i = 0; i < depth; ++i) out.append(*indent);
  }

  template <class Members, class Write>
  void write_members(std::string_view brackets, const Members& members, int depth,
                     const Write& write_one) {
    out.append(brackets.substr(0, 1));
    for (const auto& member : members) {
      if (&member != members.data()) out.append(comma);
      break_line(depth + 1);
      write_one(member);
    }
    if (!members.empty()) break_line(depth);
    out.append(brackets.substr(1));
  }

  void write_object(Entries entries, int depth) {
    if (sort_keys) std::ranges::stable_sort(entries, std::less(), &Entries::value_type::first);
    write_members("{}", entries, depth, [&](const auto& entry) {
      const std::string_view quote = entry.first.template is<Text>() ? "" : "\"";
      out.append(quote);
      write(entry.first, depth + 1);
      out.append(quote);
      out.append(colon);
      write(entry.second, depth + 1);
    });
  }

  void write(const Value& value, int depth) {
    if (value.is<Text>()) {
      write_quoted(value.text(), '"', [&](char32_t letter) { return escape(letter); }, out);
    } else if (const auto* list = value.get<List>()) {
      write_members("[]", list->items, depth, [&](const Value& item) { write(item, depth + 1); });
    } else if (value.is<Dict>()) {
      write_object(value.entries(), depth);
    } else if (value.is<None>() || value.is<bool>()) {
      out.append(value.is<None>() ? "null" : value ? "true" : "false");
    } else if (value.is_number()) {
      print(value, out);
    } else {
      value.refuse_as("a value that JSON can hold");
    }
  }
};

}  // namespace

void print(const Value& value, Text& out) {
  if (const auto* text = value.get<Text>()) {
    out.append(*text);
  } else if (const auto* list = value.get<List>()) {
    out.append(list->is_tuple ? "(" : "[");
    for (const Value& item : list->items) {
      if (&item != list->items.data()) out.append(", ");
      represent(item, out);
    }
    out.append(!list->is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")");
  } else if (const auto* dict = value.get<Dict>()) {
    out.append("{");
    for (const auto& entry : dict->entries) {
      if (&entry != dict->entries.data()) out.append(", ");
      represent(entry.first, out);
      out.append(": ");
      represent(entry.second, out);
    }
    out.append("}");
  } else if (value.is<None>() || value.is<bool>()) {
    out.append(value.is<None>() ? "None" : value ? "True" : "False");
  } else if (value.is_number()) {
    out.append(value.is<double>() ? float_text(value.number()) : std::to_string(value.integer()));
  } else if (!value.is<Undefined>()) {
    value.refuse_as("a value that can be printed");
  }
}

Text to_text(const Value& value) {
  Text text;
  print(value, text);
  return text;
}

Value to_json(const Value& value, const Arguments& arguments) {
  JsonWriter writer{.ascii_only = bool(arguments(0, "ensure_ascii")),
                    .sort_keys = bool(arguments(3, "sort_keys"))};
  if (const Value& indent = arguments(1, "indent"); !indent.is_absent()) {
    writer.indent = indentation(indent);
    writer.comma = Text(",");
  }
  if (const Value& separators = arguments(2, "separators"); !separators.is_absent()) {
    writer.comma = item_of(separators, int64_t{0}).text();
    writer.colon = item_of(separators, int64_t{1}).text();
  }
  writer.write(value, 0);
  return std::move(writer.out);
}

}  // namespace weft::jinja
