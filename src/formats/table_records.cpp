#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "formats/records.h"

namespace weft {
namespace {

constexpr int kMostTitleLines = 50;
constexpr size_t kHeaderWithin = 256 * kKiB;

struct Dialect {
  char separator;
  bool spaced = false;  // A space follows each separator, and is no part of the cell.
};

struct Row {
  std::vector<std::string> cells = {""};
  size_t bytes = 0;
  enum class End { kLine, kText, kInsideQuotes } end = End::kText;
  bool stray_quote = false;

  bool blank_from(size_t first) const {
    return std::all_of(cells.begin() + std::min(first, cells.size()), cells.end(), [](auto& cell) {
      return cell.find_first_not_of(" \t") == std::string::npos;
    });
  }
};

// The first row of `text`, by RFC 4180. A quote is special only at the start of a cell.
Row split_row(std::string_view text, Dialect dialect) {
  Row row;
  size_t& at = row.bytes;
  const char stops[] = {dialect.separator, '\n'};
  for (;;) {
    std::string& cell = row.cells.back();
    const bool quoted = text.substr(at).starts_with('"');
    for (bool first = true; text.substr(at).starts_with('"'); first = false) {
      const size_t close = text.find('"', at + 1);
      if (close == std::string_view::npos) {
        row.end = Row::End::kInsideQuotes;
        return row;
      }
      const size_t from = first ? at + 1 : at;  // A doubled quote stands for one.
      cell += text.substr(from, close - from);
      at = close + 1;
    }
    const size_t stop = std::min(text.find_first_of(stops, at, 2), text.size());
    const std::string_view bare = text.substr(at, stop - at);
    if (!quoted) cell = bare;
    row.stray_quote |= quoted && bare.find_first_not_of(' ') != std::string_view::npos;
    at = stop;
    if (at == text.size()) return row;
    if (text[at++] == '\n') {
      row.end = Row::End::kLine;
      return row;
    }
    if (dialect.spaced && text.substr(at).starts_with(' ')) ++at;
    if (row.cells.size() <= kMaxColumns) row.cells.emplace_back();
  }
}

// A table has no lists, so a conversation stands in its cell as JSON.
Json value_of(std::string cell) {
  for (const std::string_view key : {"role", "content", "from"}) {
    if (cell.starts_with(fmt::format("[{{'{}': ", key))) {
      refuse(
          "a cell holds a list as Python prints it. Write it with json.dumps, or save as JSONL.");
    }
    if (cell.starts_with(fmt::format("[{{\"{}\":", key))) {
      const bool turns = cell.find(key == "from" ? "\"value\":" : "\"content\":") != cell.npos &&
                         cell.find(key == "from" ? "\"from\":" : "\"role\":") != cell.npos;
      if (turns) return parse_json(cell, "a cell's conversation");
    }
  }
  return cell;
}

Json to_object(Row& row, const std::vector<std::string>& names, char separator) {
  if (row.stray_quote) refuse("text follows a closing quote. Inside quotes, write a quote twice.");
  if (!row.blank_from(names.size()) || row.cells.size() > kMaxColumns) {
    refuse("the row has more cells than the header's {}. Put quotes around a cell that holds {}.",
           names.size(), to_json_line(std::string(1, separator)));
  }
  Json object = Json::object();
  for (size_t i = 0; i < std::min(names.size(), row.cells.size()); ++i) {
    if (!names[i].empty()) object[names[i]] = value_of(std::move(row.cells[i]));
  }
  return object;
}

class TableReader {
 public:
  TableReader(Input text, char usual_separator, const HeaderTest& is_header)
      : text_(std::move(text)), dialect_{usual_separator} {
    if (!find_header(is_header)) find_header([](const auto&) { return true; });
    if (line_ > 1) {
      note_once(fmt::format("{}: the header is taken from line {}.", text_.name(), line_));
    }
    std::vector<std::string> sorted = *names_;
    std::erase(sorted, "");
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
      refuse("{} line {}: two columns are named {}. Rename one.", text_.name(), line_,
             to_json_line(*twice));
    }
  }

  std::optional<Record> next() {
    while (!text_.peek().empty()) {
      const int64_t first_line = line_;
      Row row = take_row();
      // The header comes again in files that were joined end to end.
      if (row.blank_from(0) || row.cells == *names_) continue;
      const auto bytes = static_cast<int64_t>(row.bytes);
      return Record{first_line, bytes,
                    [cells = std::move(row), names = names_, by = dialect_.separator]() mutable {
                      return to_object(cells, *names, by);
                    }};
    }
    return {};
  }

 private:
  // Goes to the header, and takes the dialect that finds most cells in it.
  bool find_header(const HeaderTest& is_header) {
    const std::string_view start = text_.peek(kHeaderWithin).substr(0, kHeaderWithin);
    size_t at = 0;
    for (int line = 0; line < kMostTitleLines && at < start.size(); ++line) {
      const std::string_view rest = start.substr(at, start.find('\n', at) - at);
      for (const char separator : {dialect_.separator, ',', ';', '\t', '|'}) {
        const bool spaced = rest.find(std::string{separator, ' '}) == rest.find(separator) &&
                            rest.find(separator) != std::string_view::npos;
        const Row row = split_row(rest, {separator, spaced});
        if (row.cells.size() > names_->size() && !row.blank_from(0) && is_header(row.cells)) {
          *names_ = row.cells;
          dialect_ = {separator, spaced};
        }
      }
      if (!names_->empty()) {
        advance(at);
        return true;
      }
      at += rest.size() + 1;
    }
    return false;
  }

  Row take_row() {
    for (size_t least = 1;;) {
      const std::string_view bytes = text_.peek(least);
      Row row = split_row(bytes, dialect_);
      const bool file_ended = bytes.size() < least;
      if (row.end == Row::End::kLine || (file_ended && row.end == Row::End::kText)) {
        advance(row.bytes);
        return row;
      }
      if (file_ended) {
        refuse("{} line {}: a quote in this row is never closed. Close it.", text_.name(), line_);
      }
      if (bytes.size() > kMaxRecordBytes) {
        refuse("{} line {}: the row is larger than the limit of {}. Look for an unclosed quote.",
               text_.name(), line_, format_bytes(kMaxRecordBytes));
      }
      least = std::min<size_t>(2 * bytes.size(), kMaxRecordBytes) + 1;
    }
  }

  void advance(size_t bytes) {
    line_ += std::ranges::count(text_.peek().substr(0, bytes), '\n');
    text_.skip(bytes);
  }

  Input text_;
  Dialect dialect_;
  std::shared_ptr<std::vector<std::string>> names_ = std::make_shared<std::vector<std::string>>();
  int64_t line_ = 1;
};

}  // namespace

Records table_records(Input text, char usual_separator, const HeaderTest& is_header) {
  const auto reader = std::make_shared<TableReader>(std::move(text), usual_separator, is_header);
  return [reader] { return reader->next(); };
}

}  // namespace weft
