#include "report/lines.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "formats/records.h"

namespace weft::report {
namespace {

// Python writes NaN and Infinity, which aren't JSON, where weft writes null. This filter replaces
// them with null.
class NullsForNonNumbers {
 public:
  size_t copy(Input& from, std::span<char> room) {
    constexpr std::string_view kWords[] = {"NaN", "Infinity", "-Infinity"}, kNull = "null";
    size_t size = 0;
    while (size + kNull.size() <= room.size()) {
      const std::string_view rest = from.peek(kWords[2].size());
      if (rest.empty()) break;
      const auto is_next = [&](std::string_view word) { return rest.starts_with(word); };
      const auto* word = in_string_ ? std::end(kWords) : std::ranges::find_if(kWords, is_next);
      const bool is_word = word != std::end(kWords);
      size += (is_word ? kNull : rest.substr(0, 1)).copy(&room[size], kNull.size());
      from.skip(is_word ? word->size() : 1);
      last_ = rest[0];
      in_string_ = last_ != '\n' && in_string_ != (last_ == '"' && !escaped_);
      escaped_ = in_string_ && !escaped_ && last_ == '\\';
    }
    return size;
  }

  bool at_line_start() const { return last_ == '\n'; }

 private:
  char last_ = '\n';
  bool in_string_ = false, escaped_ = false;
};

}  // namespace

void read_lines(const Path& path, const std::function<void(Json)>& take) {
  NullsForNonNumbers filter;
  const Records next = json_records(
      filtered(as_text(decompressed(Input::from_file(path))),
               [&](Input& from, std::span<char> room) { return filter.copy(from, room); }),
      JsonNumbers::kAsValues);
  while (const std::optional<Record> record = next()) {
    bool parsed = false;
    try {
      Json line = record->parse();
      parsed = true;
      take(std::move(line));
    } catch (const InputError& error) {
      if (parsed || next() || filter.at_line_start())
        refuse("{} line {}: {}", path.string(), record->place, error.what());
      note("{} line {} is unfinished, and is left out", path.string(), record->place);
    }
  }
}

}  // namespace weft::report
