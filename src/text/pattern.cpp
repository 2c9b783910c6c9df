#include "text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "text/utf8.h"

namespace weft {
namespace {

std::string reason_for(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// PCRE2's \s takes U+180E as well, so white space is spelled out.
std::string to_pcre2(std::string_view source) {
  const std::string spaces = R"(\t-\r\x{85}\p{Z})";
  std::string result;
  bool in_class = false;
  for (size_t at = 0; at < source.size(); ++at) {
    const std::string_view rest = source.substr(at);
    const bool repeats_a_count =
        rest.size() > 2 && rest[0] >= '0' && rest[0] <= '9' && rest.substr(1).starts_with("}+");
    if (rest.starts_with("\\h") || rest.starts_with("\\H") ||
        (in_class ? rest[0] == '[' || rest.starts_with("&&") : repeats_a_count)) {
      refuse("the pattern {} uses \"{}\" in a way that is not implemented", source,
             rest.substr(0, 3));
    }
    if (rest.starts_with("\\s")) {
      result += in_class ? spaces : "[" + spaces + "]";
    } else if (rest.starts_with("\\S") && !in_class) {
      result += "[^" + spaces + "]";
    } else {
      result += rest.substr(0, rest[0] == '\\' ? 2 : 1);
    }
    if (rest[0] == '\\') ++at;
    if (rest[0] == '[' || rest[0] == ']') in_class = rest[0] == '[';
  }
  return result;
}

// What one thread needs to run any pattern.
struct Matcher {
  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);
  pcre2_jit_stack* stack = pcre2_jit_stack_create(32 << 10, 16 << 20, nullptr);

  Matcher() { pcre2_jit_stack_assign(context, nullptr, stack); }
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher() {
    pcre2_jit_stack_free(stack);
    pcre2_match_context_free(context);
    pcre2_match_data_free(data);
  }
};

}  // namespace

TextPattern TextPattern::literal(std::string text) { return {std::move(text), nullptr}; }

TextPattern TextPattern::regex(std::string source) {
  const std::string pattern = to_pcre2(source);
  return compiled(std::move(source), pattern, PCRE2_MULTILINE);
}

TextPattern TextPattern::whole(std::string source) {
  const std::string pattern = source;
  return compiled(std::move(source), pattern,
                  PCRE2_DOTALL | PCRE2_ANCHORED | PCRE2_ENDANCHORED | PCRE2_MATCH_INVALID_UTF);
}

TextPattern TextPattern::compiled(std::string source, const std::string& pattern,
                                  uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C | options,
                                   &error, &offset, nullptr);
  if (code == nullptr) refuse("the pattern {} is malformed: {}", source, reason_for(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this fails, PCRE2 interprets.
  return {std::move(source), std::shared_ptr<pcre2_code>(code, pcre2_code_free)};
}

std::optional<ByteRange> TextPattern::find(std::string_view text, size_t from) const {
  if (is_literal()) {
    const size_t at = source_.empty() ? std::string_view::npos : text.find(source_, from);
    if (at == std::string_view::npos) return std::nullopt;
    return ByteRange{at, at + source_.size()};
  }
  thread_local const Matcher matcher;
  // A few passes over the text are allowed, and runaway backtracking is not.
  pcre2_set_match_limit(matcher.context, std::min<size_t>(UINT32_MAX, 1000000 + 16 * text.size()));
  const int result = pcre2_match(static_cast<const pcre2_code*>(compiled_.get()),
                                 reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                 PCRE2_NO_UTF_CHECK, matcher.data, matcher.context);
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) refuse("the tokenizer's pattern {} gave up: {}.", source_, reason_for(result));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(matcher.data);
  return ByteRange{ends[0], ends[1]};
}

bool TextPattern::matches(std::string_view text) const try {
  return find(text, 0).has_value();
} catch (const InputError&) {
  return false;
}

void TextPattern::for_each_match(std::string_view text,
                                 const std::function<void(ByteRange)>& visit) const {
  std::optional<size_t> last_end;
  for (size_t from = 0; from <= text.size();) {
    const std::optional<ByteRange> match = find(text, from);
    if (!match) return;
    if (match->size() == 0 && match->end == last_end) {
      from = utf8::next(text, from);
      continue;
    }
    visit(*match);
    last_end = from = match->end;
  }
}

}  // namespace weft
