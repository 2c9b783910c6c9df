#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "text/jinja/text.h"
#include "text/utf8.h"

namespace weft::jinja {
namespace {

constexpr size_t kNowhere = std::string::npos;

bool is_digit(char32_t letter) { return letter >= '0' && letter <= '9'; }
bool is_name_letter(char32_t letter) {
  return letter == '_' || is_digit(letter) || utf8::category(letter)[0] == 'L';
}

// Every kind of line end becomes \n, and a trailing one is dropped.
std::string with_plain_newlines(std::string_view source) {
  std::string result;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) result += source[at] == '\r' ? '\n' : source[at];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), line_(line) {}

  std::vector<Token> run() && {
    while (at_ < source_.size()) {
      const size_t tag = find_tag(at_);
      read_data(tag);
      if (tag < source_.size()) read_tag();
    }
    add(Token::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char peek(size_t at) const { return at < source_.size() ? source_[at] : '\0'; }
  bool sees(std::string_view text) const { return source_.substr(at_).starts_with(text); }
  void add(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }
  void move_to(size_t at) {
    line_ += static_cast<int>(std::count(source_.begin() + at_, source_.begin() + at, '\n'));
    at_ = at;
  }
  void take(Token::Kind kind, size_t end) {
    add(kind, source_.substr(at_, end - at_));
    move_to(end);
  }

  size_t find_tag(size_t at) const {
    for (; (at = source_.find('{', at)) != kNowhere; ++at) {
      if (peek(at + 1) == '{' || peek(at + 1) == '%' || peek(at + 1) == '#') return at;
    }
    return source_.size();
  }

  // The text up to a tag, without the white space that the tag removes.
  void read_data(size_t tag) {
    std::string_view data = source_.substr(at_, tag - at_);
    if (peek(tag + 2) == '-') {
      data = data.substr(0, skip_python_spaces_back(data, data.size()));
    } else if (tag < source_.size() && peek(tag + 1) != '{' && peek(tag + 2) != '+') {
      const size_t line_start = data.rfind('\n') + 1;  // 0 if there is no line end.
      const bool starts_line = line_start > 0 || at_ == 0 || source_[at_ - 1] == '\n';
      if (starts_line && skip_python_spaces(data, line_start) == data.size()) {
        data = data.substr(0, line_start);
      }
    }
    if (!data.empty()) add(Token::kData, data);
    move_to(tag);
  }

  // Consumes the end of a tag, if that comes next, and the white space that it removes.
  bool close(std::string_view end) {
    const char sign = sees("-") || (sees("+") && end != "}}") ? source_[at_] : '\0';
    size_t after = at_ + (sign != '\0' ? 1 : 0);
    if (!source_.substr(after).starts_with(end)) return false;
    after += end.size();
    if (sign == '-') after = skip_python_spaces(source_, after);
    if (sign == '\0' && end != "}}" && peek(after) == '\n') ++after;
    move_to(after);
    return true;
  }

  void read_tag() {
    const char kind = peek(at_ + 1);
    move_to(at_ + (peek(at_ + 2) == '-' || peek(at_ + 2) == '+' ? 3 : 2));
    if (kind == '#') {
      const size_t end = source_.find("#}", at_);
      if (end == kNowhere) refuse("a comment is not closed");
      move_to(end > at_ && (peek(end - 1) == '-' || peek(end - 1) == '+') ? end - 1 : end);
      close("#}");
      return;
    }
    add(kind == '{' ? Token::kOpenOutput : Token::kOpenStatement, "a tag");
    for (int braces = 0;;) {
      move_to(skip_python_spaces(source_, at_));
      if (at_ == source_.size()) refuse("a tag is not closed");
      if (braces == 0 && close(kind == '{' ? "}}" : "%}")) break;
      braces += sees("{") ? 1 : sees("}") ? -1 : 0;
      read_token();
    }
    add(Token::kClose, "the end of the tag");
  }

  void read_token() {
    if (sees("'") || sees("\"")) return read_string();
    if (is_digit(peek(at_))) return read_number();
    if (const size_t end = utf8::skip(source_, at_, is_name_letter); end > at_) {
      return take(Token::kName, end);
    }
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (sees(pair)) return take(Token::kSymbol, at_ + 2);
    }
    take(Token::kSymbol, utf8::next(source_, at_));
  }

  void read_number() {
    size_t end = utf8::skip(source_, at_, is_digit);
    if (source_[at_ - 1] != '.') {  // In `a.0.1`, these are two indices.
      if (peek(end) == '.' && is_digit(peek(end + 1))) end = utf8::skip(source_, end + 1, is_digit);
      const size_t digits = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if ((peek(end) == 'e' || peek(end) == 'E') && is_digit(peek(digits))) {
        end = utf8::skip(source_, digits, is_digit);
      }
    }
    take(Token::kNumber, end);
  }

  // `at` is just past the backslash, and moves past the escape.
  std::string read_escape(size_t& at) const {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = peek(at);
    if (letter == '\n' || kLetters.find(letter) != kNowhere) {
      ++at;
      return letter == '\n' ? "" : std::string(1, kMeanings[kLetters.find(letter)]);
    }
    const bool is_octal = letter >= '0' && letter <= '7';
    const size_t width = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0;
    if (!is_octal && width == 0) return "\\";
    const std::string_view digits = is_octal ? source_.substr(at, 3) : source_.substr(++at, width);
    uint32_t code = 0;
    const size_t used =
        std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr - digits.begin();
    if (used < width || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
      refuse("a string has a malformed \\{} escape", letter);
    }
    at += used;
    return utf8::encode(code);
  }

  void read_string() {
    std::string text;
    size_t at = at_ + 1;
    while (peek(at) != source_[at_]) {
      if (at >= source_.size()) refuse("a string is not closed");
      const char letter = source_[at++];
      text += letter == '\\' ? read_escape(at) : std::string(1, letter);
    }
    add(Token::kString, text);
    move_to(at + 1);
  }

  std::string_view source_;
  int& line_;
  size_t at_ = 0;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> lex(std::string_view source, int& line) {
  return Lexer(with_plain_newlines(source), line).run();
}

}  // namespace weft::jinja
