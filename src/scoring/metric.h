#pragma once

// The built-in metrics, which serve as rewards too. docs/evaluating.md defines them.

#include <optional>
#include <span>
#include <string_view>

namespace weft {

struct Metric {
  using Expected = std::optional<std::string_view>;

  std::string_view name;
  std::string_view needs;  // What it compares with, for messages.
  // Takes the answers without their reasoning. It gives nothing if the expected one is of no use to
  // it, whatever the other is.
  std::optional<bool> (*is_right)(std::string_view answer, Expected expected);

  // 1 or 0, for whole replies.
  std::optional<double> score(std::string_view reply, Expected expected) const;
};

std::span<const Metric> built_in_metrics();
const Metric* find_metric(std::string_view name);  // Null if there is none.

// What follows a reply's reasoning, without the space around it. Reasoning that is never closed
// leaves nothing.
std::string_view answer_of(std::string_view reply);

}  // namespace weft
