#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>

#include "scoring/reward_command.h"

namespace weft {

// The means of scores, in the order in which their names first came.
class ScoreMeans {
 public:
  void add(const Json& scores) {
    constexpr size_t kMostScores = 32;
    for (const auto& [name, score] : scores.items()) {
      auto sum = std::ranges::find(sums_, name, &Sum::name);
      if (sum == sums_.end()) sum = sums_.insert(sum, {name});
      if (score.is_null()) continue;
      sum->total += score.get<double>();
      ++sum->count;
    }
    if (sums_.size() <= kMostScores) return;
    blame_reward_command(
        fmt::format("gives more than {} names. Give all answers the same few.", kMostScores));
  }

  Json json() const {
    Json means = Json::object();
    for (const auto& [name, total, count] : sums_)
      means[name] = count > 0 ? Json(total / count) : Json();
    if (means.empty()) means["reward"] = nullptr;
    return means;
  }

 private:
  struct Sum {
    std::string name;
    double total = 0, count = 0;
  };
  std::vector<Sum> sums_;
};

}  // namespace weft
