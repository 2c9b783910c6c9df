#pragma once

// How tokens get from the engine's thread to a connection's.

#include <condition_variable>
#include <mutex>
#include <thread>

#include "infer/request.h"
#include "serve/bell.h"

namespace weft::serve {

// A token of one of a request's choices, or the end of that choice.
struct ChoiceEvent {
  int32_t choice = 0;
  Token token;
  std::optional<Finish> finish;
  int64_t reused = 0;  // With `finish`: the prompt's tokens that were in the cache.
};

// The events of one request. Posting never waits for the reader, and makes no system call.
class Mailbox {
 public:
  enum class Wake : uint8_t { kNever, kAtEnd, kAtNextEvent };

  explicit Mailbox(int64_t choices) : unfinished_(choices) {}

  // Returns whether the reader has asked to be woken for this, in which case the bell must be rung.
  bool post(ChoiceEvent event);
  // Says that nothing more will come, and rings the bell.
  void abandon();

  // Has the bell rung `when` that comes. Returns false instead if it has come already.
  bool ask_to_wake(Wake when);
  // Moves the events so far into `events`. Returns whether they are the last.
  bool take(std::vector<ChoiceEvent>& events);

  const Bell& bell() const { return bell_; }

 private:
  bool has_come(Wake what) const;

  std::mutex mutex_;
  std::vector<ChoiceEvent> events_;
  int64_t unfinished_;
  bool is_abandoned_ = false;
  Wake wake_ = Wake::kNever;
  Bell bell_;
};

// Rings bells on a thread of its own. Each takes a system call, and a step may have hundreds.
class BellRinger {
 public:
  BellRinger();

  // Empties `mailboxes`.
  void ring(std::vector<std::shared_ptr<Mailbox>>& mailboxes);

 private:
  void ring_until(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::vector<std::shared_ptr<Mailbox>> due_;
  std::jthread thread_;
};

}  // namespace weft::serve
