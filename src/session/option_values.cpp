#include "session/option_values.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>

#include "core/error.h"
#include "core/nearest.h"
#include "data/shape.h"

namespace weft {
namespace {

// Transformers' and TRL's names for options, where the spelling alone doesn't lead to ours.
const std::map<std::string, std::string> kOtherTrainersNames = {
    {"--learning-rate", "--lr"},
    {"--output-dir", "--out"},
    {"--output", "--out"},
    {"--dataset", "--data"},
    {"--dataset-name", "--data"},
    {"--max-length", "--seq"},
    {"--max-new-tokens", "--max-tokens"},
    {"--lr-scheduler-type", "--schedule"},
    {"--gradient-accumulation-steps", "--accum"},
    {"--gradient-checkpointing", "--recompute"}};

template <class Number>
std::optional<Number> parse_decimal(std::string_view typed) {
  std::string text = folded(typed);
  std::erase(text, '_');
  const char* first = text.data() + (text.starts_with('+') ? 1 : 0);
  const char* last = text.data() + text.size();
  Number number{};
  const auto [end, error] = std::from_chars(first, last, number);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

// The one of `known` that `name` most likely stands for, if any is close.
std::optional<std::string> suggest_name(std::string_view name,
                                        const std::vector<std::string>& known) {
  if (known.empty()) return {};
  std::string typed = folded(name.substr(0, 80));
  std::ranges::replace(typed, '_', '-');
  const auto other = kOtherTrainersNames.find(typed);
  if (other != kOtherTrainersNames.end() && std::ranges::count(known, other->second) > 0) {
    return other->second;
  }
  const std::string& closest = nearest(typed, known);
  if (edit_distance(typed, closest) <= std::min<size_t>(2, typed.size() / 2)) return closest;

  // One may be a part of the other, as --steps is of --max-steps. The first such part counts.
  const auto part_at = [&](const std::string& candidate) {
    if (candidate.starts_with(typed)) return size_t{0};
    return (typed + "-").find(candidate.substr(candidate.starts_with("--") ? 1 : 0) + "-");
  };
  const std::string& partial = *std::ranges::min_element(known, {}, part_at);
  return part_at(partial) != std::string::npos ? std::optional(partial) : std::nullopt;
}

}  // namespace

int64_t parse_integer(std::string_view text) {
  if (const auto number = parse_decimal<int64_t>(text)) return *number;
  const std::optional<double> number = parse_decimal<double>(text);
  if (!number || *number != std::trunc(*number)) {
    refuse("{:?} is not a whole number, such as 100", text);
  }
  if (std::abs(*number) > 0x1p53) refuse("{} is too large", text);
  return static_cast<int64_t>(*number);
}

double parse_real(std::string_view text) {
  const std::optional<double> number = parse_decimal<double>(text);
  if (!number || !std::isfinite(*number)) refuse("{:?} is not a number, such as 0.5 or 3e-4", text);
  return *number;
}

bool parse_truth_value(std::string_view text) {
  const std::string word = folded(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  refuse("{:?} is neither true nor false", text);
}

std::string describe_unknown(std::string_view owner, std::string_view name,
                             const std::vector<std::string>& known) {
  const std::optional<std::string> meant = suggest_name(name, known);
  return fmt::format("`{}` has no {} {}. {}", owner, name.starts_with('-') ? "option" : "command",
                     name,
                     meant ? fmt::format("Did you mean {}?", *meant) : "Its --help lists them.");
}

}  // namespace weft
