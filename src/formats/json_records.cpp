#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/records.h"

namespace weft {
namespace {

constexpr std::string_view kSpace = " \t\n";
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// Follows the strings and brackets of JSON, a byte at a time, without checking its syntax.
class Nesting {
 public:
  void step(char letter) {
    if (in_string_) {
      in_string_ = escaped_ || letter != '"';
      escaped_ = !escaped_ && letter == '\\';
    } else if (letter == '"') {
      in_string_ = true;
    } else if (letter == '{' || letter == '[') {
      if (++depth_ <= kMaxJsonDepth) keys_[depth_] = 0;
    } else if (letter == '}' || letter == ']') {
      depth_ = std::max<int64_t>(depth_ - 1, 0);
    } else if (letter == ':' && depth_ <= kMaxJsonDepth) {
      most_keys_ = std::max(most_keys_, ++keys_[depth_]);
    }
  }
  bool in_string() const { return in_string_; }
  bool at_top() const { return depth_ == 0 && !in_string_; }
  int64_t most_keys() const { return most_keys_; }

 private:
  bool in_string_ = false;
  bool escaped_ = false;
  int64_t depth_ = 0;
  int64_t keys_[kMaxJsonDepth + 1] = {};
  int64_t most_keys_ = 0;
};

bool holds_float(const Json& value) {
  return value.is_structured() ? std::any_of(value.begin(), value.end(), holds_float)
                               : value.is_number_float();
}

// A double loses its spelling, and can't hold a long integer. So this puts quotes around such
// integers, and around the numbers that stand for text: a record's own fields, and the content of
// its messages. The others, such as a tool's arguments, stay numbers. `text` must be valid JSON.
std::string with_spellings_quoted(std::string_view text) {
  std::string result;
  std::string_view last_string;
  int objects = 0;
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    const char letter = text[at];
    const bool is_number = letter == '-' || (letter >= '0' && letter <= '9');
    end = is_number ? std::min(text.find_first_not_of("+-.0123456789eE", at), text.size()) : at + 1;
    if (letter == '"') {
      while (text[end] != '"') end += text[end] == '\\' ? 2 : 1;
      last_string = text.substr(at + 1, end - at - 1);
      ++end;
    }
    objects += (letter == '{' ? 1 : 0) - (letter == '}' ? 1 : 0);
    const std::string_view token = text.substr(at, end - at);
    const bool is_text =
        objects == 1 || (objects == 2 && (last_string == "content" || last_string == "value"));
    const bool kept = is_number && (is_text || token.find_first_of(".eE") == token.npos);
    const bool quote = kept && Json::parse(token).dump() != token;
    result += quote ? fmt::format("\"{}\"", token) : token;
  }
  return result;
}

class JsonReader {
 public:
  JsonReader(Input text, JsonNumbers numbers) : text_(std::move(text)), numbers_(numbers) {
    const std::string_view start = skip_space();
    if (start.starts_with('[')) {
      text_.skip(1);
      in_array_ = true;
    }
    // A writer that indents puts nothing after the first brace.
    const size_t after_brace = start.find_first_not_of(" \t", 1);
    by_lines_ = !in_array_ && (after_brace >= start.size() || start[after_brace] != '\n');
  }

  std::optional<Record> next() {
    std::string_view start = skip_space();
    while (!by_lines_ && start.find_first_of(in_array_ ? ",]" : ",[") == 0) {
      if (start[0] != ',') in_array_ = !in_array_;
      text_.skip(1);
      start = skip_space();
    }
    if (start.empty()) {
      if (in_array_) stop("the file ends inside its array, so it is cut short. Copy it again.");
      return {};
    }
    const size_t size = by_lines_ ? line_size() : value_size();
    std::string record(text_.peek().substr(0, size));
    text_.skip(size);
    const int64_t first_line = line_;
    line_ += std::ranges::count(record, '\n');
    return Record{.place = first_line,
                  .bytes = std::ssize(record),
                  .parse = [record, numbers = numbers_] { return parse_record(record, numbers); },
                  .json = record};
  }

 private:
  // Files that were concatenated may have a byte order mark before any record.
  std::string_view skip_space() {
    for (;;) {
      const std::string_view rest = text_.peek(64);
      if (rest.starts_with(kByteOrderMark)) {
        text_.skip(kByteOrderMark.size());
        continue;
      }
      if (rest.empty() || kSpace.find(rest[0]) == std::string_view::npos) return rest;
      line_ += rest[0] == '\n' ? 1 : 0;
      text_.skip(1);
    }
  }

  // The record's bytes so far, and at least one more unless the file has ended.
  std::string_view more_than(size_t size) {
    if (size > kMaxRecordBytes) {
      stop(fmt::format("the record is larger than the limit of {}. Divide it.",
                       format_bytes(kMaxRecordBytes)));
    }
    return text_.peek(size + 1);
  }

  size_t line_size() {
    for (size_t size = 0;;) {
      const std::string_view bytes = more_than(size);
      if (const size_t end = bytes.find('\n', size); end != std::string_view::npos) return end;
      if (bytes.size() == size) return size;
      size = bytes.size();
    }
  }

  size_t value_size() {
    Nesting nesting;
    for (size_t size = 0;;) {
      const std::string_view bytes = more_than(size);
      if (bytes.size() == size) {
        if (nesting.at_top()) return size;
        stop("the record that starts here never ends. Close its brackets, or copy the file again.");
      }
      for (; size < bytes.size(); ++size) {
        const char letter = bytes[size];
        if (size > 0 && nesting.at_top() && (letter == ',' || letter == ']' || letter == '\n')) {
          return size;
        }
        if (letter == '\n' && nesting.in_string()) {
          line_ += std::ranges::count(bytes.substr(0, size), '\n');
          stop("a string is not closed on this line. Add the quote, or write a line break as \\n.");
        }
        nesting.step(letter);
      }
    }
  }

  [[noreturn]] void stop(std::string_view why) const {
    refuse("{} line {}: {}", text_.name(), line_, why);
  }

  Input text_;
  JsonNumbers numbers_;
  int64_t line_ = 1;
  bool in_array_ = false;
  bool by_lines_ = false;  // Then a broken record can't swallow the next.
};

}  // namespace

Json parse_record(std::string_view text, JsonNumbers numbers) {
  // Building an object takes time quadratic in its keys, so they are counted first.
  if (std::ranges::count(text, ':') > kMaxColumns) {
    Nesting nesting;
    for (const char letter : text) nesting.step(letter);
    if (nesting.most_keys() > kMaxColumns) refuse("an object has more than {} keys.", kMaxColumns);
  }
  // The parser would take a NUL for the end, and drop what follows.
  if (text.find('\0') != std::string_view::npos) refuse("the record holds a NUL byte.");
  Json record = parse_json(text, "the record");
  if (numbers == JsonNumbers::kAsSpelled && holds_float(record))
    record = parse_json(with_spellings_quoted(text), "the record");
  return record;
}

bool looks_like_json(std::string_view text) {
  std::string marks;
  for (const char letter : text.substr(0, 256)) {
    if (kSpace.find(letter) == std::string_view::npos) marks += letter;
  }
  return marks.starts_with("{\"") || marks.starts_with("[{\"");
}

Records json_records(Input text, JsonNumbers numbers) {
  return
      [reader = std::make_shared<JsonReader>(std::move(text), numbers)] { return reader->next(); };
}

}  // namespace weft
