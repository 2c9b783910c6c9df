#pragma once

// Notes, warnings and progress. They go to the log of the job that is running, and outside any job
// to standard error.

#include <fmt/core.h>

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "core/units.h"

namespace weft {

// Where a job's messages go. A function that is left empty drops them. The functions may be called
// on any of the job's threads, but never on two at once, and they must not throw.
struct LogSink {
  std::function<void(std::string_view line)> note;
  // Each line replaces the one before, and an empty line says that the task has ended.
  std::function<void(std::string_view line)> progress;
  double progress_seconds = 0.1;  // The least time between two lines of progress.
};

// One job's messages.
struct Log {
  LogSink sink;
  std::set<std::string, std::less<>> said;  // By note_once().
};

// While one exists, this thread's messages go to `log`. So do those of threads that have no scope
// of their own, such as the job's workers.
class LogScope {
 public:
  explicit LogScope(Log& log);
  LogScope(const LogScope&) = delete;
  LogScope& operator=(const LogScope&) = delete;
  ~LogScope();
};

// A terminal obeys control characters, and names and data may hold any. This spells them out, as
// \x1b, except for tabs and newlines. Every message goes through it.
std::string printable(std::string_view text);

// With `once`, the line is dropped if this job has already said it.
void log_line(std::string_view line, bool once = false);

template <class... Args>
void note(fmt::format_string<Args...> message, Args&&... args) {
  log_line(fmt::format(message, std::forward<Args>(args)...));
}

inline void note_once(std::string_view line) { log_line(line, true); }

// A module is linked with its own copy of this code, which must pass its notes to the program's.
void forward_notes(decltype(&log_line) to);

// The progress of one task.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  // Cheap to call often. A `milestone` is shown however soon it follows the last update.
  void update(std::string_view line, bool milestone = false);

 private:
  Stopwatch since_shown_;
  bool was_shown_ = false;
};

}  // namespace weft
