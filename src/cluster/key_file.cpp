#include "cluster/key_file.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/input.h"
#include "core/nearest.h"
#include "core/units.h"

namespace weft {
namespace {

constexpr size_t kMostKeyFileBytes = kMiB;
constexpr double kMostCount = 1 << 20;

struct NamedUnit {
  std::string_view name;
  double size;
};

// The units used for output come first, in ascending order. The rest are only accepted as input.
std::vector<NamedUnit> units_of(Quantity kind) {
  switch (kind) {
    case Quantity::kShare:
      return {{"%", 0.01}};
    case Quantity::kSeconds:
      return {{"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"ns", 1e-9}, {"µs", 1e-6}, {"μs", 1e-6}};
    case Quantity::kBytes:
      return {{"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40},
              {"MB", 1e6},     {"GB", 1e9},     {"TB", 1e12}};
    case Quantity::kByteRate:
      return {{"MB/s", 1e6},       {"GB/s", 1e9},        {"TB/s", 1e12},
              {"MiB/s", 0x1p20},   {"GiB/s", 0x1p30},    {"Mbit/s", 1e6 / 8},
              {"Gbit/s", 1e9 / 8}, {"Tbit/s", 1e12 / 8}, {"Gbps", 1e9 / 8}};
    case Quantity::kFlopRate:
      return {{"GFLOP/s", 1e9}, {"TFLOP/s", 1e12}, {"PFLOP/s", 1e15}, {"TFLOPS", 1e12}};
    default:
      return {{"", 1}};
  }
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlank = " \t\v\f";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kBlank)));
  return text.substr(0, text.find_last_not_of(kBlank) + 1);
}

// The words of `text` in lower case, joined by `between`.
std::string joined_words(std::string_view text, std::string_view between) {
  std::string result;
  bool gap = false;
  for (const unsigned char letter : text) {
    if (std::isspace(letter) != 0 || letter == ',') {
      gap = !result.empty();
      continue;
    }
    if (std::exchange(gap, false)) result += between;
    result += static_cast<char>(std::tolower(letter));
  }
  return result;
}

}  // namespace

void KeyLine::reject(std::string_view why) const { refuse("{}: {}.", place, why); }

void KeyLine::reject_key(const std::vector<std::string>& known) const {
  const std::string name = (section.empty() ? key : "[" + section + "] " + key).substr(0, 80);
  reject(fmt::format("there is no key `{}`. The nearest is `{}`", name, nearest(name, known)));
}

double KeyLine::quantity(Quantity kind, bool may_be_zero) const {
  double number = 0;
  const char* const last = value.data() + value.size();
  const auto [end, error] = std::from_chars(value.data(), last, number);
  const std::string_view unit = trimmed({end, last});
  if (unit.ends_with("Gb/s") || unit.ends_with("Mb/s") || unit.ends_with("Tb/s") ||
      unit == "GBps") {
    reject(fmt::format("letter case doesn't count here, so write `{}` as {}bit/s or {}B/s", unit,
                       unit[0], unit[0]));
  }
  const std::vector<NamedUnit> units = units_of(kind);
  const auto found = std::ranges::find(units, joined_words(unit, ""), [](const NamedUnit& known) {
    return joined_words(known.name, "");
  });
  const double result = found == units.end() ? -1 : number * found->size;
  const double most = kind == Quantity::kCount ? kMostCount : kind == Quantity::kShare ? 1 : 1e24;
  if (error == std::errc() && (result >= 1e-12 || (result == 0 && may_be_zero)) && result <= most &&
      (kind != Quantity::kCount || result == std::floor(result))) {
    return result;
  }
  std::string wanted = kind == Quantity::kCount ? "a whole number" : "a number";
  wanted += may_be_zero ? " from 0" : " above 0";
  if (most < 1e24) wanted += ", up to " + format_quantity(most, kind);
  for (const NamedUnit& known : units) {
    if (units.size() > 1)
      wanted += fmt::format("{}{}", &known == units.data() ? " in " : ", ", known.name);
  }
  reject(fmt::format("{} is `{:.80}`, and should be {}", key, value, wanted));
}

std::vector<std::string> KeyLine::words() const {
  std::vector<std::string> result = {""};
  for (const char letter : joined_words(value, " ")) {
    if (letter == ' ') {
      result.emplace_back();
    } else {
      result.back() += letter;
    }
  }
  return result;
}

std::vector<KeyLine> read_key_file(const Path& path) {
  std::string text = read_text(path, kMostKeyFileBytes);
  for (size_t at = 0; (at = text.find("\u00a0", at)) != std::string::npos;)
    text.replace(at, 2, "  ");

  std::vector<KeyLine> lines;
  std::map<std::pair<std::string, std::string>, int> seen;
  std::string section;
  int number = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const std::string_view whole = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), whole.size() + 1));
    ++number;
    const std::string_view content = trimmed(whole.substr(0, whole.find('#')));
    if (content.empty()) continue;
    if (content.front() == '[' && content.back() == ']') {
      section = joined_words(content.substr(1, content.size() - 2), "_");
      continue;
    }
    const size_t equals = content.find('=');
    KeyLine line{fmt::format("{} line {}", path.string(), number), section,
                 joined_words(content.substr(0, equals), "_")};
    if (equals == std::string_view::npos || line.key.empty()) {
      line.reject("this should be `key = value`, a [section] or a # comment");
    }
    line.value = trimmed(content.substr(equals + 1));
    if (line.value.empty()) line.reject(fmt::format("{:.80} has no value. Give it one", line.key));
    if (const auto [first, fresh] = seen.try_emplace({section, line.key}, number); !fresh) {
      line.reject(fmt::format("{:.80} was set on line {}. Keep one", line.key, first->second));
    }
    lines.push_back(std::move(line));
  }
  return lines;
}

std::string format_quantity(double value, Quantity kind) {
  const std::vector<NamedUnit> units = units_of(kind);
  size_t chosen = 0;
  while (chosen + 1 < std::min<size_t>(units.size(), 3) && value >= units[chosen + 1].size)
    ++chosen;
  const auto& [name, size] = units[chosen];
  if (kind == Quantity::kCount) return fmt::format("{:.0f}", value);
  return fmt::format("{:.5g}{}{}", value / size, name.empty() ? "" : " ", name);
}

}  // namespace weft
