#include "core/terminal.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace weft {
namespace {

std::mutex terminal_mutex;
std::atomic<bool> muted = false;
bool line_is_open = false;  // A progress line is showing, with no newline after it.

bool on_terminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

// A line that wraps can't be rewritten.
std::string_view cut_to_terminal(std::string_view line) {
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1;
  return known ? line.substr(0, size.ws_col - 1) : line;
}

void show(std::string_view line, bool leave_open) {
  const std::lock_guard lock(terminal_mutex);
  const std::string text =
      fmt::format("{}{}{}", line_is_open ? "\r\033[K" : "", line, leave_open ? "" : "\n");
  std::fwrite(text.data(), 1, text.size(), stderr);
  line_is_open = leave_open;
}

void close_line() {
  const std::lock_guard lock(terminal_mutex);
  if (std::exchange(line_is_open, false)) std::fputc('\n', stderr);
}

}  // namespace

LogSink standard_error_sink() {
  const bool rewrites = on_terminal();
  const auto show_note = [](std::string_view line) {
    if (!muted) show(line, false);
  };
  const auto show_progress = [rewrites](std::string_view line) {
    if (line.empty()) return close_line();
    if (!muted) show(rewrites ? cut_to_terminal(line) : line, rewrites);
  };
  return {show_note, show_progress, rewrites ? 0.1 : 5.0};
}

void mute_notes() { muted = true; }

void log_failure(std::string_view message) { show("weft: " + printable(message), false); }

}  // namespace weft
