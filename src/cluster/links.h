#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "cluster/collectives.h"

namespace weft {

// Simulates one rank's messages in flight. The messages of a group run in order. Those of different
// groups run concurrently, and slow down equally when they oversubscribe a link. Successive calls
// must not go back in time.
class SharedLinks {
 public:
  using Observer = std::function<void(int message, int group, double start, double end)>;

  SharedLinks(int groups, size_t messages, Observer observer = {})
      : queues_(groups), under_way_(messages), observer_(std::move(observer)) {}

  void start(double time, int message, int group, const MessageCost& cost);
  // Returns the time at which a wait that begins at `time` ends.
  double wait(double time, int message);
  // Returns the time at which the group's messages would all finish under the current load.
  double expected_end(int group) const;

 private:
  struct Flow {
    int message;
    MessageCost cost;
    double left;  // The seconds that it still needs, if it has the links to itself.
    double started;
  };

  double slowdown() const;
  // Advances the clock to `limit`, or until a message ends.
  void advance(double limit);

  std::vector<std::deque<Flow>> queues_;
  std::vector<int> under_way_;  // For each message, how many copies are in flight.
  int flows_ = 0;
  double now_ = 0;
  Observer observer_;
};

}  // namespace weft
