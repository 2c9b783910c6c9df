#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "formats/records.h"
#include "formats/table.h"

namespace weft {
namespace {

constexpr size_t kHeaderWithin = 256 * kKiB;

struct Dialect {
  char separator;
  bool spaced = false;  // A space follows each separator, and isn't part of the cell.
  bool quoting = true;  // Otherwise a quote is a character like any other.
};

struct Row {
  Cells cells = {""};
  size_t bytes = 0;
  enum class End { kLine, kText, kInsideQuotes } end = End::kText;
  bool stray_quote = false;    // Text follows a closing quote.
  bool bare_quote = false;     // An unquoted cell contains a quote.
  bool doubled_quote = false;  // A quoted cell contains a doubled quote.
  bool ambiguous = false;      // Without quoting, it would be several good rows.

  bool blank_from(size_t first) const {
    return are_blank(std::span(cells).subspan(std::min(first, cells.size())));
  }
};

// The first row of `text`, by RFC 4180. A quote is special only at the start of a cell.
Row split_row(std::string_view text, Dialect dialect) {
  Row row;
  size_t& at = row.bytes;
  const char stops[] = {dialect.separator, '\n'};
  for (;;) {
    std::string& cell = row.cells.back();
    const bool quoted = dialect.quoting && text.substr(at).starts_with('"');
    for (bool first = true; quoted && text.substr(at).starts_with('"'); first = false) {
      const size_t close = text.find('"', at + 1);
      if (close == std::string_view::npos) {
        row.end = Row::End::kInsideQuotes;
        return row;
      }
      const size_t from = first ? at + 1 : at;  // A doubled quote stands for one.
      cell += text.substr(from, close - from);
      row.doubled_quote |= !first;
      at = close + 1;
    }
    const size_t stop = std::min(text.find_first_of(stops, at, 2), text.size());
    const std::string_view bare = text.substr(at, stop - at);
    if (!quoted) cell = bare;
    row.bare_quote |= !quoted && bare.find('"') != std::string_view::npos;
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

Json to_object(Row& row, const Cells& names, char separator) {
  if (row.stray_quote) refuse("text follows a closing quote. Inside quotes, write a quote twice.");
  if (row.ambiguous) {
    refuse(
        "a cell opens a quote that a later line closes, so these lines may be one row or several. "
        "Save the file as CSV or JSONL.");
  }
  if (!row.blank_from(names.size()) || row.cells.size() > kMaxColumns) {
    refuse("the row has more cells than the header's {}. Put quotes around a cell that holds {}.",
           names.size(), to_json_line(std::string(1, separator)));
  }
  return row_as_object(std::move(row.cells), names);
}

struct TableHeader {
  Cells names;
  Dialect dialect;
  size_t offset;
};

// The first line that `is_header` accepts, in the dialect that finds most cells in it.
std::optional<TableHeader> find_header(std::string_view text, char usual,
                                       const HeaderTest& is_header) {
  text = text.substr(0, kHeaderWithin);
  size_t at = 0;
  for (int line = 0; line < kMostTitleLines && at < text.size(); ++line) {
    const std::string_view rest = text.substr(at, text.find('\n', at) - at);
    TableHeader best{.offset = at};
    for (const char separator : {usual, ',', ';', '\t', '|'}) {
      const bool spaced = rest.find(std::string{separator, ' '}) == rest.find(separator) &&
                          rest.find(separator) != std::string_view::npos;
      const Row row = split_row(rest, {separator, spaced});
      if (row.cells.size() > best.names.size() && !row.blank_from(0) && is_header(row.cells)) {
        best = {row.cells, {separator, spaced}, at};
      }
    }
    if (!best.names.empty()) return best;
    at += rest.size() + 1;
  }
  return {};
}

bool any_names(const Cells& /*names*/) { return true; }

// Whether each line of `text` is a row of `width` cells, if quotes are characters like any other.
bool fits_without_quoting(std::string_view text, Dialect dialect, size_t width) {
  dialect.quoting = false;
  while (!text.empty()) {
    const Row line = split_row(text, dialect);
    if (line.cells.size() != width && !line.blank_from(0)) return false;
    text.remove_prefix(line.bytes);
  }
  return true;
}

class TableReader {
 public:
  TableReader(Input text, char usual_separator, const HeaderTest& is_header)
      : text_(std::move(text)), dialect_{usual_separator} {
    const std::string_view start = text_.peek(kHeaderWithin);
    std::optional<TableHeader> header = find_header(start, usual_separator, is_header);
    if (!header) header = find_header(start, usual_separator, any_names);
    if (!header) return;
    *names_ = header->names;
    dialect_ = header->dialect;
    advance(header->offset);
    if (line_ > 1) {
      note_once(fmt::format("{}: the header is taken from line {}.", text_.name(), line_));
    }
    require_distinct(*names_, fmt::format("{} line {}", text_.name(), line_));
    if (dialect_.separator == '\t' || dialect_.separator == '|') settle_quoting();
  }

  std::optional<Record> next() {
    while (!text_.peek().empty()) {
      const int64_t first_line = line_;
      Row row = take_row();
      // The header is repeated in files that were concatenated.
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
  // Some programs quote the cells of TSV as in CSV, and others write them as they are, inch marks
  // and all. The first rows usually show which kind wrote this file.
  void settle_quoting() {
    std::string_view rest = text_.peek(kHeaderWithin);
    const bool whole_file = rest.size() < kHeaderWithin;
    bool plain = false;
    for (bool header = true; !rest.empty(); header = false) {
      const Row row = split_row(rest, dialect_);
      if (row.end != Row::End::kLine && !whole_file) break;
      plain |= row.stray_quote || row.bare_quote || row.end == Row::End::kInsideQuotes;
      if (row.end == Row::End::kInsideQuotes) break;
      if (header ? rest.starts_with('"') : needs_quoting(row, rest)) return;
      rest.remove_prefix(row.bytes);
    }
    dialect_.quoting = !plain;
    unsure_of_quoting_ = !plain;
  }

  // Whether the row at the start of `text` makes sense only with quoting.
  bool needs_quoting(const Row& row, std::string_view text) const {
    return !row.stray_quote && !row.bare_quote && row.cells.size() == names_->size() &&
           (row.doubled_quote ||
            !fits_without_quoting(text.substr(0, row.bytes), dialect_, names_->size()));
  }

  Row take_row() {
    for (size_t least = 1;;) {
      const std::string_view bytes = text_.peek(least);
      Row row = split_row(bytes, dialect_);
      const bool file_ended = bytes.size() < least;
      if (row.end == Row::End::kLine || (file_ended && row.end == Row::End::kText)) {
        unsure_of_quoting_ = unsure_of_quoting_ && !needs_quoting(row, bytes);
        row.ambiguous = unsure_of_quoting_ && bytes.find('\n') < row.bytes - 1;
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
  bool unsure_of_quoting_ = false;
  std::shared_ptr<Cells> names_ = std::make_shared<Cells>();
  int64_t line_ = 1;
};

}  // namespace

Records table_records(Input text, char usual_separator, const HeaderTest& is_header) {
  const auto reader = std::make_shared<TableReader>(std::move(text), usual_separator, is_header);
  return [reader] { return reader->next(); };
}

bool has_header(std::string_view text, const HeaderTest& is_header) {
  return find_header(text, ',', is_header).has_value();
}

bool looks_like_table(std::string_view text) {
  constexpr int kRowsCompared = 20;
  const std::optional<TableHeader> header = find_header(text, ',', any_names);
  if (!header || header->dialect.spaced) return false;  // Prose has a space after its commas.
  const auto is_name = [](const std::string& cell) {
    const auto fits = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == ' '; };
    return cell.size() <= 40 && std::ranges::all_of(cell, fits);
  };
  if (!std::ranges::all_of(header->names, is_name)) return false;
  if (header->names.size() == 1) return header->names.front() == "text";
  text.remove_prefix(header->offset);
  int rows = 0;
  for (; rows < kRowsCompared && !text.empty(); ++rows) {
    const Row row = split_row(text, header->dialect);
    const bool cut_off = rows > 1 && row.end != Row::End::kLine;
    if (cut_off) break;
    if (row.cells.size() != header->names.size() && !row.blank_from(0)) return false;
    text.remove_prefix(row.bytes);
  }
  return rows > 1;
}

}  // namespace weft
