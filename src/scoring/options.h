#pragma once

#include <string>
#include <vector>

namespace weft {

struct ScoringOptions {
  std::vector<std::string> metrics;  // Those that aren't built in come from the command.
  std::string command;
  double timeout = 60;  // The seconds that the command may take over an answer.

  bool any() const { return !metrics.empty() || !command.empty(); }
};

}  // namespace weft
