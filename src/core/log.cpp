#include "core/log.h"

#include "core/activity.h"

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "core/terminal.h"

namespace weft {
namespace {

struct OpenScope {
  const LogScope* scope;
  std::thread::id thread;
  Log* log;
};

std::recursive_mutex log_mutex;  // Recursive, because a sink may call back into the library.
std::vector<OpenScope> open_scopes;
std::atomic<decltype(&log_line)> forwarded_to = nullptr;

// The caller holds log_mutex.
Log& current_log() {
  for (auto open = open_scopes.rbegin(); open != open_scopes.rend(); ++open) {
    if (open->thread == std::this_thread::get_id()) return *open->log;
  }
  static Log outside_any_job{standard_error_sink()};
  return open_scopes.empty() ? outside_any_job : *open_scopes.back().log;
}

}  // namespace

LogScope::LogScope(Log& log) {
  const std::lock_guard lock(log_mutex);
  open_scopes.push_back({this, std::this_thread::get_id(), &log});
}

LogScope::~LogScope() {
  const std::lock_guard lock(log_mutex);
  std::erase_if(open_scopes, [this](const OpenScope& open) { return open.scope == this; });
}

std::string printable(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    // The controls from U+0080 to U+009F take two bytes.
    const bool wide = text[i] == '\xc2' && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    const auto code = static_cast<unsigned char>(text[wide ? ++i : i]);
    const bool control = wide || code == 0x7f || (code < ' ' && code != '\n' && code != '\t');
    shown += control ? fmt::format("\\x{:02x}", code) : std::string(1, text[i]);
  }
  return shown;
}

void log_line(std::string_view line, bool once) {
  if (const auto to = forwarded_to.load()) return to(line, once);
  const std::lock_guard lock(log_mutex);
  Log& log = current_log();
  if (once && !log.said.emplace(line).second) return;
  if (log.sink.note) log.sink.note(printable(line));
}

void forward_notes(decltype(&log_line) to) { forwarded_to = to != &log_line ? to : nullptr; }

ProgressLine::~ProgressLine() {
  const std::lock_guard lock(log_mutex);
  const LogSink& sink = current_log().sink;
  if (was_shown_ && sink.progress) sink.progress("");
}

void ProgressLine::update(std::string_view line, bool milestone) {
  this_process().advance();
  const std::lock_guard lock(log_mutex);
  const LogSink& sink = current_log().sink;
  if (!sink.progress || (!milestone && since_shown_.seconds() < sink.progress_seconds)) return;
  sink.progress(printable(line));
  since_shown_ = {};
  was_shown_ = true;
}

}  // namespace weft
