#include "scoring/metric.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "scoring/final_number.h"
#include "text/reasoning.h"

namespace weft {
namespace {

std::optional<bool> is_same_text(std::string_view answer, Metric::Expected expected) {
  if (!expected) return {};
  return answer == *expected;
}

std::optional<bool> is_same_number(std::string_view answer, Metric::Expected expected) {
  const std::optional<WrittenNumber> wanted = final_number(expected.value_or(""));
  if (!wanted) return {};
  return final_number(answer) == wanted;
}

std::optional<SortedJson> parsed_if_json(std::string_view text) try {
  // The parser would take a NUL for the end.
  if (text.find('\0') != std::string_view::npos) return {};
  return std::make_optional(parse_sorted_json(text, "the answer"));
} catch (const InputError&) {
  return {};
}

// The whole answer, or else its first block of code.
std::optional<SortedJson> json_in(std::string_view answer) {
  constexpr std::string_view kFence = "```";
  if (std::optional<SortedJson> whole = parsed_if_json(answer)) return whole;
  const size_t fence = answer.find(kFence);
  if (fence == std::string_view::npos) return {};
  std::string_view block = answer.substr(fence + kFence.size());
  if (block.starts_with("json") || block.starts_with("JSON")) block.remove_prefix(4);
  // A string in the JSON may hold a fence, but no line break before it.
  const size_t on_own_line = block.find("\n```");
  return parsed_if_json(
      block.substr(0, on_own_line != std::string_view::npos ? on_own_line : block.rfind(kFence)));
}

std::optional<bool> is_same_json(std::string_view answer, Metric::Expected expected) {
  const std::optional<SortedJson> given = json_in(answer);
  if (!expected) return given && given->is_structured();
  const std::optional<SortedJson> wanted = json_in(*expected);
  if (!wanted) return {};
  return given && *given == *wanted;
}

constexpr Metric kBuiltInMetrics[] = {{"exact", "a reply", is_same_text},
                                      {"number", "a reply with a number", is_same_number},
                                      {"json", "a reply that is JSON", is_same_json}};

}  // namespace

std::optional<double> Metric::score(std::string_view reply, Expected expected) const {
  if (expected) expected = answer_of(*expected);
  if (expected == "") return {};  // It is nothing but reasoning.
  const std::optional<bool> right = is_right(answer_of(reply), expected);
  if (!right) return {};
  return *right ? 1 : 0;
}

std::span<const Metric> built_in_metrics() { return kBuiltInMetrics; }

const Metric* find_metric(std::string_view name) {
  const Metric* found = std::ranges::find(kBuiltInMetrics, name, &Metric::name);
  return found != std::end(kBuiltInMetrics) ? found : nullptr;
}

std::string_view answer_of(std::string_view reply) {
  if (const std::optional<ReasonedText> reasoned = ReasonedText::of(reply))
    reply = reasoned->answer;
  return stripped(reply.substr(0, reply.find(kThink)));
}

}  // namespace weft
