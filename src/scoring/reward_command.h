#pragma once

#include <deque>
#include <functional>

#include "core/error.h"
#include "core/json.h"
#include "core/units.h"
#include "scoring/child_process.h"

namespace weft {

// The reward command has crashed, hung, or answered with something that isn't a score.
class RewardError : public Error {
 public:
  using Error::Error;
};

// Throws a RewardError that goes on from "--reward-command" with `what`.
[[noreturn]] void blame_reward_command(std::string_view what);

inline constexpr char kMessages[] = "messages";

// A user's program that scores completions. It reads a line of JSON for each, and answers each with
// a line, in order. It works while its caller generates more. After a RewardError it is unusable.
class RewardCommand {
 public:
  // Gets null, a number, or an object whose values are those, but for a list under kMessages.
  using OnAnswer = std::function<void(const Json& answer)>;

  // It may take `timeout` seconds over each answer.
  RewardCommand(const std::string& command, double timeout);

  // Queues a line, and delivers the answers that are ready. It waits only if the command has fallen
  // far behind. `where` names the record in messages.
  void ask(const std::string& line, std::string where, OnAnswer on_answer);
  // Delivers all the answers that are still to come.
  void wait();
  // The same, for the last time. It also checks that the command then ends well.
  void finish();

 private:
  struct Question {
    std::string where;
    OnAnswer on_answer;
  };

  void exchange(double seconds);
  void deliver(std::string_view line);

  double timeout_;
  ChildProcess process_;
  std::deque<Question> open_;  // Those without an answer yet.
  std::string unsent_, received_;
  Stopwatch silence_;
  bool is_finishing_ = false;
};

}  // namespace weft
