#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "cluster/collectives.h"

namespace weft {

// One rank's messages under way. Each group's go in order; those of different groups go at once,
// and all slow down alike when together they ask more of a link than it has. Time only moves on.
class SharedLinks {
 public:
  using Observer = std::function<void(int message, int group, double start, double end)>;

  SharedLinks(int groups, size_t messages, Observer observer = {})
      : queues_(groups), under_way_(messages), observer_(std::move(observer)) {}

  void start(double time, int message, int group, const MessageCost& cost);
  // When a wait that begins at `time` ends.
  double wait(double time, int message);
  // When the group's messages would all be done, if the links stayed as busy as they are.
  double expected_end(int group) const;

 private:
  struct Flow {
    int message;
    MessageCost cost;
    double left;  // In seconds alone on the links.
    double started;
  };

  double slowdown() const;
  // Moves on until `limit`, or until a message ends.
  void advance(double limit);

  std::vector<std::deque<Flow>> queues_;
  std::vector<int> under_way_;  // Of each message.
  int flows_ = 0;
  double now_ = 0;
  Observer observer_;
};

}  // namespace weft
