#include "grammar/number_range.h"

#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

namespace weft::grammar {
namespace {

constexpr int kMaxWholeDigits = 19, kMaxSignificantDigits = 15, kMaxFractionDigits = 20;

int16_t order_of(int64_t a, int64_t b) { return a < b ? -1 : a > b ? 1 : 0; }

struct Decimal {
  explicit Decimal(std::string_view text) : is_negative(text.starts_with('-')) {
    text.remove_prefix(is_negative ? 1 : 0);
    whole = text.substr(0, text.find('.'));
    fraction = text.substr(std::min(text.size(), whole.size() + 1));
  }

  bool is_negative;
  std::string whole, fraction;  // The fraction doesn't end with a zero.
};

// All that matters of the start of a number's text.
struct NumberStart {
  bool is_negative = false, has_point = false;
  int16_t digits = 0;  // Since the start, or since the point.
  int16_t significant = 0;
  // [bounds]: how the digits so far compare with those of each bound, without the signs.
  std::array<int16_t, NumberRange::kMaxBounds> orders{};
  // As in long division: whether the digits so far leave no remainder, and what the remainder adds
  // to the next digit.
  bool divides = true;
  int64_t carry = 0;

  auto operator<=>(const NumberStart&) const = default;
};

class NumberChecker {
 public:
  explicit NumberChecker(const NumberRange& range) : range_(range) {
    for (const NumberRange::Bound& bound : range.bounds) bounds_.emplace_back(bound.number);
    if (!range.multiple_of) return;
    const Decimal step(*range.multiple_of);
    const std::string digits = step.whole + step.fraction;
    const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), divisor_);
    places_ = static_cast<int>(step.fraction.size());
    if (result.ec != std::errc() || places_ > kMaxFractionDigits)
      refuse("it has too many digits to enforce.");
  }

  std::optional<NumberStart> after(NumberStart number, char letter) const {
    if (letter == '-') {
      if (number != NumberStart()) return {};
      number.is_negative = true;
      return number;
    }
    if (letter == '.') {
      if (range_.is_integer || number.has_point || number.digits == 0) return {};
      return after_point(number);
    }
    const bool is_zero = !number.has_point && number.digits == 1 && number.significant == 0;
    const bool is_full = number.has_point ? number.digits == kMaxFractionDigits ||
                                                number.significant >= kMaxSignificantDigits
                                          : number.digits == kMaxWholeDigits;
    if (is_zero || is_full) return {};
    for (size_t i = 0; i < bounds_.size(); ++i) {
      const std::string& digits = number.has_point ? bounds_[i].fraction : bounds_[i].whole;
      const char theirs = number.digits < std::ssize(digits) ? digits[number.digits] : '0';
      if (number.orders[i] == 0) number.orders[i] = order_of(letter, theirs);
    }
    if (!number.has_point || number.digits < places_) {
      divide(number, letter - '0');
    } else if (range_.multiple_of && letter != '0') {
      return {};
    }
    if (number.significant > 0 || letter != '0') ++number.significant;
    ++number.digits;
    return number;
  }

  bool accepts(NumberStart number) const {
    if (number.digits == 0 || (number.is_negative && number.significant == 0)) return false;
    if (!number.has_point) number = after_point(number);
    for (size_t i = 0; i < bounds_.size(); ++i) {
      int order = number.orders[i];
      if (order == 0 && number.digits < std::ssize(bounds_[i].fraction)) order = -1;
      if (number.is_negative != bounds_[i].is_negative) order = 1;
      if (number.is_negative != range_.bounds[i].is_upper) order = -order;
      if (order < 0 || (order == 0 && range_.bounds[i].is_exclusive)) return false;
    }
    for (int place = number.digits; place < places_; ++place) divide(number, 0);
    return number.divides;
  }

 private:
  void divide(NumberStart& number, int digit) const {
    const int64_t remainder = (number.carry + digit) % divisor_;
    number.divides = remainder == 0;
    number.carry = remainder * 10 % divisor_;
  }

  // Of two whole parts, the longer is the greater whatever their digits.
  NumberStart after_point(NumberStart number) const {
    for (size_t i = 0; i < bounds_.size(); ++i) {
      const int16_t by_length = order_of(number.digits, std::ssize(bounds_[i].whole));
      if (by_length != 0) number.orders[i] = by_length;
    }
    number.has_point = true;
    number.digits = 0;
    return number;
  }

  const NumberRange& range_;
  std::vector<Decimal> bounds_;
  // multiple_of is `divisor_` times 10 to the power of minus `places_`.
  int32_t divisor_ = 1;
  int places_ = 0;
};

}  // namespace

std::string decimal_text(const Json& number) {
  if (number.is_number_integer()) return number.dump();
  if (number == 0) return "0";   // Also for -0.0.
  std::array<char, 400> text{};  // The least double has 324 places.
  char* end = std::to_chars(text.data(), text.data() + text.size(), number.get<double>(),
                            std::chars_format::fixed)
                  .ptr;
  return {text.data(), end};
}

Automaton NumberRange::automaton(Budget& budget) const {
  const NumberChecker checker(*this);
  return Automaton::explore(NumberStart(), budget, [&](const NumberStart& number, const auto& add) {
    for (const char letter : std::string_view("-.0123456789")) {
      const auto code = static_cast<char32_t>(letter);
      if (const auto next = checker.after(number, letter)) add({code, code}, *next);
    }
    return checker.accepts(number);
  });
}

}  // namespace weft::grammar
