#pragma once

// The line-based protocol between the ranks and their coordinator. It carries no tensors.
//
//   A rank says                      The coordinator says
//   weft-1 RANK SIZE HOST TOKEN      deny MESSAGE, to a stranger
//   give TEXT                        take TEXT, for each rank in turn, once all have given
//   done, or fail STATUS MESSAGE     end STATUS MESSAGE
//   beat MOVED MESSAGES WAITING      signal NUMBER
//
// The coordinator's heartbeat is an empty line. A rank's says whether it has made progress since
// the last, how many messages it has begun, and whether it waits for one.

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>
#include <utility>

#include "core/units.h"

namespace weft {

constexpr std::string_view kGreeting = "weft-1";
constexpr double kBeatSeconds = 0.25;
constexpr int kPollMilliseconds = 50;

struct Deadlines {
  double start = 600;   // Seconds for all ranks to arrive.
  double silence = 60;  // Seconds without a heartbeat.
  double stall = 1800;  // Seconds in which no rank makes progress.
};

// How a job ended: the exit status of all its ranks, and the reason unless that is 0.
struct Verdict {
  int status = 0;
  std::string message;
};

// Counts only the time in which this process ran, so that suspending a whole job doesn't make it
// time out.
class WakingClock {
 public:
  double now() { return seconds_ += std::min(std::exchange(lap_, {}).seconds(), 2 * kBeatSeconds); }

 private:
  Stopwatch lap_;
  double seconds_ = 0;
};

inline std::string_view take_word(std::string_view& line) {
  const std::string_view word = line.substr(0, line.find(' '));
  line.remove_prefix(std::min(line.size(), word.size() + 1));
  return word;
}

// -1 unless the next word is a number.
inline int take_number(std::string_view& line) {
  const std::string_view word = take_word(line);
  int number = -1;
  return std::from_chars(word.begin(), word.end(), number).ptr == word.end() ? number : -1;
}

}  // namespace weft
