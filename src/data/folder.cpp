#include "data/folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "data/shape.h"

namespace weft {
namespace {

const std::map<std::string, FileKind> kKinds = {
    {".txt", FileKind::kText},       {".text", FileKind::kText},
    {".md", FileKind::kText},        {".json", FileKind::kJson},
    {".jsonl", FileKind::kJson},     {".ndjson", FileKind::kJson},
    {".csv", FileKind::kCsv},        {".tsv", FileKind::kTsv},
    {".xlsx", FileKind::kBinary},    {".xlsm", FileKind::kBinary},
    {".parquet", FileKind::kBinary}, {".parq", FileKind::kBinary},
    {".pq", FileKind::kBinary},      {".arrow", FileKind::kBinary},
    {".arrows", FileKind::kBinary},  {".feather", FileKind::kBinary},
    {".bin", FileKind::kBinary}};
const std::set<std::string> kCompressors = {".gz", ".zst", ".zstd", ".xz", ".bz2"};
const std::set<std::string> kDescriptions = {"config.json", "dataset_dict.json",
                                             "dataset_info.json", "dataset_infos.json"};

constexpr char kAboutTheData[] = "about the data";

bool holds_both(const Path& folder, const char* one, const char* other) {
  std::error_code no_folder;
  return exists(folder / one, no_folder) && exists(folder / other, no_folder);
}

// The files of a folder that `save_to_disk` wrote. Its other Arrow files are cached results.
std::optional<std::set<Path>> saved_files(const Path& folder) {
  if (!holds_both(folder, "state.json", "dataset_info.json")) return {};
  std::set<Path> files;
  try {
    const Json state = read_json_object(folder / "state.json");
    for (const Json& entry : state.at("_data_files")) {
      files.insert(folder / entry.at("filename").get<std::string>());
    }
  } catch (const Json::exception&) {
    refuse("{} lists no _data_files. Save the dataset again.", (folder / "state.json").string());
  }
  for (const Path& file : files) {
    if (std::error_code absent; !exists(file, absent)) {
      refuse("{} is missing, and state.json lists it. Copy the folder again.", file.string());
    }
  }
  return files;
}

std::vector<Path> entries_of(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(*entry);
  }
  if (error) refuse("{}: cannot list this folder: {}.", folder.string(), error.message());
  std::ranges::sort(entries);
  return entries;
}

class FolderWalk {
 public:
  FolderContents contents;

  void enter(const Path& folder) {
    if (!entered_.insert(canonical(folder)).second) {
      contents.left_out["already read by another name"].push_back(folder);
      return;
    }
    const std::optional<std::set<Path>> saved = saved_files(folder);
    for (const Path& entry : entries_of(folder)) {
      std::error_code broken_link;  // Opening it will say what is wrong.
      const bool is_folder = is_directory(entry, broken_link);
      if (const char* reason = why_left_out(entry, is_folder, saved)) {
        contents.left_out[reason].push_back(entry);
      } else if (is_folder) {
        enter(entry);
      } else {
        contents.files.push_back(entry);
      }
    }
  }

 private:
  static const char* why_left_out(const Path& entry, bool is_folder,
                                  const std::optional<std::set<Path>>& saved) {
    const std::string name = entry.filename();
    if (name.starts_with('.') || name.starts_with("~$")) return "hidden";  // ~$ is Excel's lock.
    // A run may write beside its data, and must find the same files when it resumes.
    if (is_folder) return holds_both(entry, ".lock", "metrics.jsonl") ? "a run's folder" : nullptr;
    if (describes_the_data(entry) || (saved && name == "state.json")) return kAboutTheData;
    if (saved && !saved->contains(entry)) return "not part of the saved dataset";
    return kind_of(entry) == FileKind::kUnknown ? "of no known kind" : nullptr;
  }

  std::set<Path> entered_;
};

}  // namespace

FileKind kind_of(const Path& path) {
  Path name = folded(path.filename().string());
  if (kCompressors.contains(name.extension())) name = name.stem();
  const auto found = kKinds.find(name.extension());
  return found == kKinds.end() ? FileKind::kUnknown : found->second;
}

bool describes_the_data(const Path& path) {
  const std::string name = path.filename(), lower = folded(name);
  if (kDescriptions.contains(lower)) return true;
  if (kind_of(path) != FileKind::kText && kind_of(path) != FileKind::kUnknown) return false;
  return std::ranges::any_of(std::array{"README", "LICENSE", "LICENCE"}, [&](const char* word) {
    return name.starts_with(word) || lower.substr(0, lower.find('.')) == folded(word);
  });
}

FolderContents list_folder(const Path& folder) {
  FolderWalk walk;
  walk.enter(folder);
  return std::move(walk.contents);
}

}  // namespace weft
