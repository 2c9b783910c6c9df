#include "formats/timeline.h"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "core/units.h"

namespace weft {
namespace {

std::string as_json(std::string_view text) {
  std::string json = "\"";
  for (const char letter : text) {
    const bool plain = static_cast<unsigned char>(letter) >= ' ' && letter != '"' && letter != '\\';
    json += plain ? std::string(1, letter) : fmt::format("\\u{:04x}", static_cast<int>(letter));
  }
  return json + '"';
}

// Both ends of a span are rounded to nanoseconds, so that spans which touch don't come to overlap.
double microseconds(double seconds) { return std::round(seconds * 1e9) / 1e3; }

}  // namespace

void TimelineFile::add(const Span& span) {
  const auto [process, new_process] = processes_.emplace(span.process, processes_.size() + 1);
  const auto [track, new_track] =
      tracks_.emplace(std::pair(process->second, span.track), tracks_.size() + 1);
  const std::string place = fmt::format(R"("pid":{},"tid":{})", process->second, track->second);
  const auto label = [&](std::string_view kind, std::string_view name) {
    add_event(fmt::format(R"("ph":"M",{},"name":"{}_name","args":{{"name":{}}})", place, kind,
                          as_json(name)));
  };
  if (new_process) label("process", span.process);
  if (new_track) label("thread", span.track);
  add_event(fmt::format(R"("ph":"X",{},"name":{},"ts":{:.3f},"dur":{:.3f},"args":{{"detail":{}}})",
                        place, as_json(span.name), microseconds(span.start),
                        microseconds(span.end) - microseconds(span.start), as_json(span.detail)));
}

void TimelineFile::add_event(std::string_view fields) {
  buffer_ += fmt::format("{}{{{}}}", std::exchange(separator_, ",\n"), fields);
  if (std::ssize(buffer_) > kMiB) file_.write(std::exchange(buffer_, {}));
}

void TimelineFile::commit() {
  file_.write(buffer_ + "\n]}\n");
  file_.commit();
}

}  // namespace weft
