#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weft {

struct ScoringOptions {
  // Names that aren't built in come from the command.
  std::vector<std::string> metrics;
  std::vector<std::string> rewards;  // Each is NAME or NAME:WEIGHT.
  std::string command;
  double timeout = 60;  // The seconds that the command may take over an answer.
  std::string format_pattern;
  int64_t max_turns = 1;  // The model's, in one rollout.

  bool any() const { return !metrics.empty() || !rewards.empty() || !command.empty(); }
};

}  // namespace weft
