#include "data/source.h"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "data/folder.h"
#include "data/splits.h"

namespace weft {
namespace {

constexpr size_t kSniffedBytes = 64 * kKiB;

// Parquet and workbooks are read from their ends, so piped or compressed ones are copied first.
File seekable(const Path& path, Input& bytes) {
  if (is_regular_file(path) && !is_compressed(Input::from_file(path).peek(kKiB))) {
    return {path, O_RDONLY};
  }
  File copy = File::temporary();
  for (std::string_view piece = bytes.peek(); !piece.empty(); piece = bytes.peek()) {
    copy.write(piece);
    bytes.skip(piece.size());
  }
  return copy;
}

void check_is_text(std::string_view start, const Path& path) {
  if (start.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.",
           path.string());
  }
  if (start.starts_with("\xd0\xcf\x11\xe0")) {
    refuse("{} is an .xls workbook, or has a password. Save it as plain .xlsx.", path.string());
  }
  if (kind_of(path) == FileKind::kBinary && path.extension() != ".bin") {
    refuse(
        "{} does not begin as its kind of file does, so it is damaged or misnamed. Get it again.",
        path.string());
  }
  if (start.substr(0, kKiB).find('\0') != std::string_view::npos) {
    refuse(
        "{} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8 text, JSON, CSV or Parquet.",
        path.string());
  }
}

// Whether the first record is of a known shape.
bool begins_with_an_example(const Records& records, const Columns& columns) try {
  const std::optional<Record> first = records();
  return first && columns.match(first->parse()).shape != nullptr;
} catch (const InputError&) {
  return false;
}

// A pipe has no extension, and spreadsheets save tables as .txt, so there the contents decide. A
// file that is named as text stays text unless it holds examples.
FileKind kind_of_text(const Path& path, Input& text, const Columns& columns) {
  const FileKind named = kind_of(path);
  if (named == FileKind::kJson || named == FileKind::kCsv || named == FileKind::kTsv) return named;
  const std::string_view start = text.peek(kSniffedBytes);
  if (looks_like_json(start)) {
    const bool records =
        named != FileKind::kText ||
        begins_with_an_example(json_records(Input::from_bytes("", start)), columns);
    return records ? FileKind::kJson : FileKind::kText;
  }
  if (path.extension() == ".md") return FileKind::kText;  // Its tables are part of the text.
  const auto is_header = [&](const std::vector<std::string>& names) {
    const std::optional<Columns::Match> match = columns.match(names);
    return match && match->column_of.size() > 1;
  };
  const bool table =
      has_header(start, is_header) || (named != FileKind::kText && looks_like_table(start));
  return table ? FileKind::kCsv : FileKind::kText;
}

std::vector<std::string> sheets_of_split(const Path& path, const std::vector<std::string>& names,
                                         Split wanted) {
  std::set<std::optional<Split>> present;
  for (const std::string& name : names) present.insert(split_of(name));
  const std::optional<Split> chosen = choose_split(present, wanted);
  if (!present.contains(chosen)) return names;  // The file was asked for, and has nothing else.
  std::vector<std::string> taken, others;
  for (const std::string& name : names) (split_of(name) == chosen ? taken : others).push_back(name);
  if (!others.empty()) {
    note_once(fmt::format("{}: sheets left out as not part of the {} split: {}.", path.string(),
                          name_of(chosen.value_or(wanted)), fmt::join(others, ", ")));
  }
  return taken;
}

// A source of records, or an empty one if there are none.
Source with_records(const Path& path, const Records& records, std::string_view unit) {
  std::optional<Record> first = records();
  if (!first) return {path};
  const auto all = [ahead = std::move(first), records]() mutable {
    return ahead ? std::exchange(ahead, std::nullopt) : records();
  };
  return {.path = path, .records = all, .unit = unit};
}

}  // namespace

std::string Source::where(const Record& record) const {
  return fmt::format("{} {}{} {}", path.string(), record.part, unit, record.place);
}

Records counted_down(Records all, int64_t& left) {
  return [&left, next = std::move(all)] {
    std::optional<Record> record = left > 0 ? next() : std::nullopt;
    left -= record ? 1 : 0;
    return record;
  };
}

Source open_source(const Path& path, const Columns& columns, Split split, bool all_columns) {
  if (is_token_shard(path)) {
    const MappedTokens shard = read_token_shard(path);
    return shard.count > 0 ? Source{path, shard} : Source{path};
  }
  const auto is_header = [&](const auto& names) { return columns.match(names).has_value(); };
  const auto wanted = [columns](const std::string& name) { return columns.might_use(name); };
  Input bytes = decompressed(Input::from_file(path));
  if (const std::optional<ArrowFormat> format = arrow_format_of(bytes.peek(kKiB))) {
    const auto is_read = [=](const std::string& name) {
      return wanted(name) || (all_columns && !names_media(folded(name)));
    };
    return with_records(path, arrow_records(seekable(path, bytes), path, *format, is_read), "row");
  }
  if (bytes.peek(kKiB).starts_with("PK\3\4")) {
    const auto choose = [&](const auto& names) { return sheets_of_split(path, names, split); };
    return with_records(
        path, workbook_records(seekable(path, bytes), path, is_header, wanted, choose), "row");
  }

  Input text = as_text(std::move(bytes));
  const std::string_view start = text.peek(kKiB);
  if (start.size() < kKiB && start.find_first_not_of(" \t\n") == std::string_view::npos) {
    return {path};
  }
  check_is_text(start, path);
  const FileKind kind = kind_of_text(path, text, columns);
  if (kind == FileKind::kText) return {.path = path, .text = std::move(text)};
  if (kind == FileKind::kJson) return with_records(path, json_records(std::move(text)), "line");
  const char separator = kind == FileKind::kTsv ? '\t' : ',';
  return with_records(path, table_records(std::move(text), separator, is_header), "line");
}

}  // namespace weft
