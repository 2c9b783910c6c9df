#include "data/source.h"

#include <glob.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/log.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

const std::set<std::string> kText = {".txt", ".text", ".md"};
const std::set<std::string> kJson = {".json", ".jsonl", ".ndjson"};
const std::set<std::string> kTables = {".csv", ".tsv"};
const std::set<std::string> kBinary = {".parquet", ".bin"};

// ".jsonl" for "Chats.JSONL.gz".
std::string kind_of(const Path& path) {
  const Path name = folded(path.filename().string());
  const bool packed =
      name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd";
  return (packed ? name.stem() : name).extension();
}

bool is_data_file(const Path& path) {
  const std::string name = folded(path.filename().string()), kind = kind_of(path);
  if (name.starts_with("readme") || name.starts_with("license") ||
      name.starts_with("dataset_info")) {
    return false;
  }
  return kText.contains(kind) || kJson.contains(kind) || kTables.contains(kind) ||
         kBinary.contains(kind);
}

// A run may write beside its data, and must find the same files when it resumes.
bool is_runs_folder(const Path& path) {
  std::error_code no_folder;
  return fs::exists(path / ".lock", no_folder) && fs::exists(path / "metrics.jsonl", no_folder);
}

std::vector<Path> files_under(const Path& folder) {
  std::vector<Path> files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().native().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (is_runs_folder(*entry)) {
      note_once(
          fmt::format("{} is a run's folder, so no data is read from it.", entry->path().string()));
      entry.disable_recursion_pending();
    } else if (!entry->is_directory() && is_data_file(*entry)) {
      files.push_back(*entry);
    }
  }
  if (error) refuse("{}: cannot list this folder: {}.", folder.string(), error.message());
  if (files.empty()) {
    refuse(
        "{} holds no .txt, .md, .json, .jsonl, .csv, .tsv, .parquet or .bin file. Name the files.",
        folder.string());
  }
  std::ranges::sort(files);
  return files;
}

std::vector<Path> matches_of(const std::string& pattern) {
  if (std::error_code unreadable; fs::exists(pattern, unreadable)) return {pattern};
  glob_t found{};
  glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE | GLOB_NOSORT, nullptr, &found);
  std::vector<Path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (paths.empty()) refuse("{}: there is no such file or folder. Check the path.", pattern);
  std::ranges::sort(paths);
  return paths;
}

void check_is_text(std::string_view start, const Path& path) {
  if (start.find_first_not_of(" \t\n") == std::string_view::npos && start.size() < kKiB) {
    refuse("{} is empty. Fill it, or leave it out.", path.string());
  }
  if (start.starts_with("version https://git-lfs")) {
    refuse("{} is a Git LFS pointer, not the data. Run `git lfs pull` in its folder.",
           path.string());
  }
  if (start.starts_with("PK\3\4")) {
    refuse("{} is a zip archive or a workbook. Unpack it, or save it as CSV.", path.string());
  }
  if (start.starts_with(kParquetMark) || kind_of(path) == ".parquet") {
    refuse(
        "{} cannot be read as Parquet, which must be a whole, plain file: not compressed or piped.",
        path.string());
  }
  if (start.substr(0, kKiB).find('\0') != std::string_view::npos) {
    refuse(
        "{} has NUL bytes, so it is not UTF-8 text. Save it as UTF-8 text, JSON, CSV or Parquet.",
        path.string());
  }
}

}  // namespace

std::vector<Path> list_data_files(const std::vector<std::string>& patterns) {
  if (patterns.empty()) refuse("there is no data. Name some with --data.");
  std::vector<Path> files;
  for (const std::string& pattern : patterns) {
    for (const Path& path : matches_of(pattern)) {
      const std::vector<Path> found =
          fs::is_directory(path) ? files_under(path) : std::vector{path};
      files.insert(files.end(), found.begin(), found.end());
    }
  }
  return files;
}

std::string Source::where(const Record& record) const {
  return fmt::format("{} {} {}", path.string(), unit, record.place);
}

Source open_source(const Path& path, const Columns& columns) {
  if (is_token_shard(path)) return {path, read_token_shard(path)};
  Input bytes = Input::from_file(path);
  if (bytes.peek(4).starts_with(kParquetMark) && fs::is_regular_file(path)) {
    const auto wanted = [columns](const std::string& name) { return columns.might_use(name); };
    return {.path = path, .records = parquet_records(path, wanted), .unit = "row"};
  }

  Input text = as_text(decompressed(std::move(bytes)));
  const std::string_view start = text.peek(kKiB);
  check_is_text(start, path);
  const std::string kind = kind_of(path);
  if (kTables.contains(kind)) {
    const auto is_header = [&](const auto& names) { return columns.match(names).has_value(); };
    return {.path = path,
            .records = table_records(std::move(text), kind == ".tsv" ? '\t' : ',', is_header)};
  }
  if (kJson.contains(kind) || (looks_like_json(start) && !kText.contains(kind))) {
    return {.path = path, .records = json_records(std::move(text))};
  }
  if (looks_like_json(start)) {
    note("{} is read as plain text. If it holds JSON records, name it .jsonl.", path.string());
  }
  return {.path = path, .text = std::move(text)};
}

}  // namespace weft
