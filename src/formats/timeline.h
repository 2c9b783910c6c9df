#pragma once

#include <map>

#include "core/files.h"

namespace weft {

// Writes a timeline that Perfetto opens, in the Trace Event JSON format, as it is given.
class TimelineFile {
 public:
  // On one track, two spans are apart or one holds the other.
  struct Span {
    std::string_view process, track;  // Such as "rank 3" and "compute".
    std::string_view name;
    double start, end;        // In seconds.
    std::string_view detail;  // Shown when the span is selected.
  };

  explicit TimelineFile(const Path& path) : file_(path) {
    require_replaceable(path, {buffer_}, "a timeline");
  }

  void add(const Span& span);
  void commit();

 private:
  void add_event(std::string_view fields);

  AtomicFile file_;
  std::string buffer_ = R"({"traceEvents":[)";
  const char* separator_ = "\n";
  std::map<std::string, size_t> processes_;
  std::map<std::pair<size_t, std::string>, size_t> tracks_;
};

}  // namespace weft
