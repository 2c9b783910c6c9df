#include "cluster/links.h"

#include <algorithm>
#include <cmath>

namespace weft {

void SharedLinks::start(double time, int message, int group, const MessageCost& cost) {
  while (now_ < time) advance(time);
  if (cost.seconds == 0) return;
  queues_[group].push_back({message, cost, cost.seconds, now_});
  ++under_way_[message];
  ++flows_;
}

double SharedLinks::wait(double time, int message) {
  while (under_way_[message] > 0) advance(HUGE_VAL);
  return std::max(time, now_);
}

double SharedLinks::expected_end(int group) const {
  double left = 0;
  for (const Flow& flow : queues_[group]) left += flow.left;
  return now_ + left * slowdown();
}

double SharedLinks::slowdown() const {
  double inner = 0, outer = 0;
  for (const std::deque<Flow>& queue : queues_) {
    if (queue.empty()) continue;
    inner += queue.front().cost.inner / queue.front().cost.seconds;
    outer += queue.front().cost.outer / queue.front().cost.seconds;
  }
  return std::max({1.0, inner, outer});
}

void SharedLinks::advance(double limit) {
  double least = HUGE_VAL;
  for (size_t group = 0; flows_ > 0 && group < queues_.size(); ++group) {
    if (!queues_[group].empty()) least = std::min(least, queues_[group].front().left);
  }
  const double stretch = flows_ > 1 ? slowdown() : 1;
  const bool ends_first = now_ + least * stretch <= limit;
  const double progress = ends_first ? least : (limit - now_) / stretch;
  now_ = ends_first ? now_ + least * stretch : limit;
  for (size_t group = 0; flows_ > 0 && group < queues_.size(); ++group) {
    std::deque<Flow>& queue = queues_[group];
    if (queue.empty()) continue;
    queue.front().left -= progress;
    if (queue.front().left > 0) continue;
    if (observer_)
      observer_(queue.front().message, static_cast<int>(group), queue.front().started, now_);
    --under_way_[queue.front().message];
    --flows_;
    queue.pop_front();
    if (!queue.empty()) queue.front().started = now_;
  }
}

}  // namespace weft
