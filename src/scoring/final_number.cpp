#include "scoring/final_number.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <vector>

namespace weft {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }
bool is_ascii_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

// Reads numbers from the front of a text. A read that fails takes nothing.
struct NumberReader {
  std::string_view rest;

  char at(size_t offset) const { return offset < rest.size() ? rest[offset] : '\0'; }

  bool take(std::initializer_list<std::string_view> choices) {
    const auto* found = std::ranges::find_if(choices, [&](auto c) { return rest.starts_with(c); });
    if (found != choices.end()) rest.remove_prefix(found->size());
    return found != choices.end();
  }

  std::string digits() {
    const size_t count = std::ranges::find_if_not(rest, is_ascii_digit) - rest.begin();
    const std::string_view found = rest.substr(0, count);
    rest.remove_prefix(count);
    return std::string(found);
  }

  // A comma separates thousands only if exactly three digits follow it.
  std::string grouped_digits() {
    std::string all = digits();
    if (all.empty() || all.size() > 3 || all[0] == '0') return all;
    for (NumberReader next = *this; next.take({"{,}", ",\\!", "\\,", ","}); *this = next) {
      const std::string group = next.digits();
      if (group.size() != 3) break;
      all += group;
    }
    return all;
  }

  std::string exponent() {
    NumberReader next = *this;
    if (!next.take({"e", "E"})) return "";
    const std::string sign = next.take({"-", "+"}) && at(1) == '-' ? "e-" : "e";
    if (!is_ascii_digit(next.at(0))) return "";
    *this = next;
    return sign + digits();
  }

  std::optional<WrittenNumber> decimal() {
    const std::string whole = grouped_digits();
    std::string fraction;
    if (at(0) == '.' && is_ascii_digit(at(1)) && take({"."})) fraction = digits();
    if (whole.empty() && fraction.empty()) return {};
    const std::string text = whole + "." + fraction + "0" + exponent();
    WrittenNumber number{std::numeric_limits<long double>::quiet_NaN()};  // If it is out of range.
    std::from_chars(text.data(), text.data() + text.size(), number.value);
    const size_t first = std::min(whole.find_first_not_of('0'), whole.size());
    if (whole.size() - first > std::numeric_limits<long double>::digits10)
      number.digits = whole.substr(first);
    return number;
  }

  // A divisor between these two marks, unless it is zero.
  std::optional<long double> divisor(std::string_view before, std::string_view after) {
    NumberReader next = *this;
    if (!next.take({before})) return {};
    const std::optional<WrittenNumber> number = next.decimal();
    if (!number || number->value == 0 || !next.take({after})) return {};
    *this = next;
    return number->value;
  }

  // LaTeX needs no braces around single digits: \frac12 is a half.
  std::optional<long double> fraction_of_digits() {
    NumberReader next = *this;
    if (!next.take({"\\frac", "\\dfrac", "\\tfrac"}) || !is_ascii_digit(next.at(0)) ||
        !is_ascii_digit(next.at(1)) || next.at(1) == '0')
      return {};
    rest = next.rest.substr(2);
    return static_cast<long double>(next.at(0) - '0') / (next.at(1) - '0');
  }

  std::optional<WrittenNumber> number(bool may_have_sign = true) {
    NumberReader next = *this;
    bool is_negative = may_have_sign && next.take({"-", "−"});
    next.take({"\\$", "$", "€", "£", "¥"});
    if (const auto fraction = next.fraction_of_digits()) {
      *this = next;
      return WrittenNumber{is_negative ? -*fraction : *fraction};
    }
    const bool is_latex = next.take({"\\frac{", "\\dfrac{", "\\tfrac{"});
    if (is_latex && next.take({"-", "−"})) is_negative = !is_negative;
    std::optional<WrittenNumber> found = next.decimal();
    if (!found) return {};
    if (const auto by = is_latex ? next.divisor("}{", "}") : next.divisor("/", ""))
      found->value /= *by;
    if (is_negative) found->value = -found->value;
    *this = next;
    return found;
  }
};

std::vector<WrittenNumber> numbers_in(std::string_view text) {
  std::vector<WrittenNumber> numbers;
  for (NumberReader reader{text}; !reader.rest.empty();) {
    // In "5-3", "COVID-19" and "so...5", the mark is not a part of the number.
    const char before = reader.rest.size() < text.size() ? reader.rest.data()[-1] : ' ';
    const bool is_joined = is_ascii_digit(before) || is_ascii_letter(before) || before == ')';
    const bool is_period = reader.at(0) == '.' && (is_joined || before == '.');
    if ((is_ascii_letter(before) || before == '}') && reader.take({"^{", "^"})) {
      reader.number();  // The power of a unit, as in cm^2.
    } else if (auto number = is_period ? std::nullopt : reader.number(!is_joined)) {
      numbers.push_back(std::move(*number));
    } else {
      reader.rest.remove_prefix(1);
    }
  }
  return numbers;
}

// Markdown has the same mark for headings, such as "#### Step 2" and "#### 2. Add them".
std::optional<WrittenNumber> number_after_hashes(std::string_view text) {
  for (size_t at = text.find("####"); at != kNowhere; at = text.find("####", at + 1)) {
    NumberReader reader{text.substr(at + 4)};
    while (reader.take({" ", "*"})) {
    }
    std::optional<WrittenNumber> number = reader.number();
    const bool is_heading = reader.take({". ", ") ", ": "}) && reader.at(0) > ' ';
    if (number && !is_heading) return number;
  }
  return {};
}

// Whether LaTeX has a variable or a function. Letters in \text{}, and whole words, are units.
bool has_formula(std::string_view text) {
  constexpr std::string_view kPlain[] = {"frac", "dfrac", "tfrac", "circ", "left", "right", "quad"};
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_ascii_letter(text[at])) continue;
    const char before = at > 0 ? text[at - 1] : ' ';
    const std::string_view rest = text.substr(at);
    const std::string_view word(rest.begin(), std::ranges::find_if_not(rest, is_ascii_letter));
    at += word.size();
    const bool is_exponent = word == "e" && is_ascii_digit(before) && at < text.size();
    if (before == '\\' &&
        (word.starts_with("text") || word.starts_with("math") || word == "mbox")) {
      at = std::min(text.find('}', at), text.size());
    } else if (before == '\\' ? std::ranges::count(kPlain, word) == 0
                              : word.size() == 1 && !is_exponent) {
      return true;
    }
  }
  return false;
}

// `text` follows the box's opening brace. A box that holds a formula has no number.
std::optional<WrittenNumber> boxed_number(std::string_view text) {
  size_t end = 0;
  for (int64_t depth = 1; depth > 0; ++end) {
    if (end == text.size()) return {};
    depth += (text[end] == '{' ? 1 : 0) - (text[end] == '}' ? 1 : 0);
  }
  text = text.substr(0, end - 1);
  if (const size_t equals = text.rfind('='); equals != kNowhere) text.remove_prefix(equals + 1);
  if (has_formula(text)) return {};
  const std::vector<WrittenNumber> numbers = numbers_in(text);
  return numbers.size() == 1 ? std::optional(numbers[0]) : std::nullopt;
}

}  // namespace

std::optional<WrittenNumber> final_number(std::string_view text) {
  constexpr std::string_view kBox = "\\boxed{";
  if (std::optional<WrittenNumber> number = number_after_hashes(text)) return number;
  if (const size_t box = text.rfind(kBox); box != kNowhere)
    return boxed_number(text.substr(box + kBox.size()));
  if (const size_t tag = text.rfind("<answer>"); tag != kNowhere)
    text = text.substr(0, text.find("</answer>", tag)).substr(tag);
  const std::vector<WrittenNumber> numbers = numbers_in(text);
  return numbers.empty() ? std::nullopt : std::optional(numbers.back());
}

}  // namespace weft
