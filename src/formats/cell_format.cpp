#include "formats/cell_format.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>

namespace weft {
namespace {

constexpr double kLastDay = 2958466;  // The end of the year 9999.
constexpr int kMostPlaces = 30;

// The first section of a format code, which is the one for positive numbers.
struct FormatCode {
  std::string before, after;  // The literal text around the number, such as a currency sign.
  std::string marks;          // The rest, in lower case: "#,##0.00", or "yyyymmdd".
  bool elapsed = false;       // A duration, whose hours may exceed 24.
  bool divided = false;       // Literal text stands between the marks, as in "000-0000".

  bool has(std::string_view any) const { return marks.find_first_of(any) != std::string::npos; }

  void add_literal(std::string_view text) { (marks.empty() ? before : after) += text; }
  void add_mark(char mark) {
    divided |= !after.empty();
    marks += static_cast<char>(std::tolower(static_cast<unsigned char>(mark)));
  }
};

FormatCode parse_format(std::string_view text) {
  FormatCode code;
  const auto take = [&](size_t count) {
    const std::string_view taken = text.substr(0, count);
    text.remove_prefix(taken.size());
    return taken;
  };
  const auto take_until = [&](char close) {
    const std::string_view taken = take(text.find(close));
    take(1);
    return taken;
  };
  while (!text.empty() && text[0] != ';') {
    const char letter = take(1)[0];
    if (letter == '"') {
      code.add_literal(take_until('"'));
    } else if (letter == '\\') {
      code.add_literal(take(1));
    } else if (letter == '_' || letter == '*') {  // Padding, by the next character.
      take(1);
      while (!text.empty() && (text[0] & 0xc0) == 0x80) take(1);
    } else if (letter == '[') {  // A currency as in [$€-407], elapsed time, or a colour.
      const std::string_view inside = take_until(']');
      if (inside.starts_with('$')) code.add_literal(inside.substr(1, inside.find('-') - 1));
      if (!inside.empty() && inside.find_first_not_of("hHmMsS") == std::string_view::npos) {
        code.elapsed = true;
        code.add_mark('h');
      }
    } else if (std::isalpha(static_cast<unsigned char>(letter)) != 0 ||
               std::string_view("0#?.,/@%").find(letter) != std::string_view::npos) {
      if (letter != '%') code.add_mark(letter);
      if (letter == '%') code.add_literal("%");
    } else {
      code.add_literal({&letter, 1});
    }
  }
  return code;
}

// Spreadsheets keep 15 digits, so 0.1 + 0.2 shows as 0.3.
std::string general(double number) {
  const bool whole = number == std::trunc(number) && std::abs(number) < 0x1p53;
  return whole ? fmt::format("{:.0f}", number) : fmt::format("{:.15g}", number);
}

std::string date_and_time(double days, const FormatCode& code, bool from_1904) {
  using namespace std::chrono;
  const seconds total{std::llround(days * 86400)};
  const bool has_time = code.has("hs");
  const bool has_date = code.has("dy") || !has_time;
  const auto day = code.elapsed ? std::chrono::days(0) : floor<std::chrono::days>(total);
  const hh_mm_ss clock(total - day);
  std::string time = fmt::format("{:02}:{:02}", clock.hours().count(), clock.minutes().count());
  if (code.has("s")) time += fmt::format(":{:02}", clock.seconds().count());
  if (!has_date) return time;
  // Day 1 is 1900-01-01, and the count includes a 29 February that 1900 did not have.
  const bool early = days >= 1 && days < 60;
  const sys_days first = from_1904 ? 1904y / 1 / 1 : 1899y / 12 / (early ? 31 : 30);
  const year_month_day date(first + day);
  return fmt::format("{:04}-{:02}-{:02}{}", static_cast<int>(date.year()),
                     static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()),
                     has_time ? " " + time : "");
}

std::string fixed_point(double number, const FormatCode& code) {
  const std::string_view marks = code.marks;
  const std::string_view whole = marks.substr(0, marks.find('.'));
  const std::string_view fraction = marks.substr(std::min(whole.size() + 1, marks.size()));
  const int places = std::min<int>(kMostPlaces, std::ssize(fraction));
  const bool percent = (code.before + code.after).find('%') != std::string::npos;
  const double scaled = std::abs(number) * std::pow(10.0, places + (percent ? 2 : 0));
  const double rounded = std::round(std::strtod(general(scaled).c_str(), nullptr));
  const auto least = std::max<int64_t>(1, std::ranges::count(whole, '0'));
  std::string digits = fmt::format("{:0{}.0f}", rounded, least + places);
  std::string tail = digits.substr(digits.size() - places);
  digits.resize(digits.size() - places);
  while (std::ssize(tail) > std::ranges::count(fraction, '0') && tail.back() == '0')
    tail.pop_back();
  if (code.has(",")) {
    for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  }
  return fmt::format("{}{}{}{}{}{}", number < 0 && rounded > 0 ? "-" : "", code.before, digits,
                     tail.empty() ? "" : ".", tail, code.after);
}

}  // namespace

// By ECMA-376, part 1, section 18.8.30.
std::string built_in_format(int id) {
  if (id == 1) return "0";
  if (id == 2) return "0.00";
  if (id == 3 || id == 37 || id == 38) return "#,##0";
  if (id == 4 || id == 39 || id == 40) return "#,##0.00";
  if (id == 9) return "0%";
  if (id == 10) return "0.00%";
  if (id == 18 || id == 20 || id == 32) return "h:mm";
  if (id == 19 || id == 21 || id == 33 || id == 45 || id == 47) return "h:mm:ss";
  if (id == 22) return "yyyy-mm-dd h:mm";
  if (id == 46) return "[h]:mm:ss";
  const bool date = (id >= 14 && id <= 17) || (id >= 27 && id <= 36) || (id >= 50 && id <= 58);
  return date ? "yyyy-mm-dd" : "General";
}

std::string format_cell(double number, std::string_view code, bool from_1904) {
  const FormatCode parsed = parse_format(code);
  if (parsed.has("ymdhs") && std::abs(number) < kLastDay) {
    return date_and_time(number, parsed, from_1904);
  }
  const bool fixed = parsed.has("0#") && !parsed.divided && !parsed.marks.ends_with(',') &&
                     parsed.marks.find_first_not_of("0#.,") == std::string::npos;
  return fixed && std::abs(number) < 0x1p53 ? fixed_point(number, parsed) : general(number);
}

}  // namespace weft
