#include "data/hub_dataset.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <ranges>

#include "core/error.h"
#include "core/input.h"
#include "core/log.h"
#include "data/folder.h"
#include "data/splits.h"

namespace weft {
namespace {

using Files = std::vector<std::string>;
using FilesBySplit = std::map<std::string, Files>;

constexpr const char* kCardFile[] = {"README.md"};

struct DatasetName {
  explicit DatasetName(std::string text) {
    text.erase(0, HubDataset::kPrefix.size());
    const auto cut_at = [&](size_t mark) {
      if (mark == std::string::npos) return std::string();
      return std::exchange(text, text.substr(0, mark)).substr(mark + 1);
    };
    revision = cut_at(text.find('@'));
    split = cut_at(text.find(':'));
    config = cut_at(text.find('/', text.find('/') + 1));
    repository = text;
  }

  std::string repository, config, split, revision;
};

// As fsspec has it, * stays inside a folder, and ** is any number of folders.
bool glob_matches(const std::string& pattern, const std::string& file) {
  const size_t deep = pattern.find("**");
  if (deep == std::string::npos) return fnmatch(pattern.c_str(), file.c_str(), FNM_PATHNAME) == 0;
  std::string in_no_folder = pattern;
  if (const size_t at = pattern.find("**/"); at != std::string::npos) in_no_folder.erase(at, 3);
  return fnmatch(pattern.c_str(), file.c_str(), 0) == 0 ||
         fnmatch(in_no_folder.c_str(), file.c_str(), FNM_PATHNAME) == 0;
}

// The data files inside `folder`, which is "" for all.
Files data_files_in(const Files& all, const Path& folder) {
  const std::string prefix = folder.empty() ? "" : (folder / "").string();
  Files found;
  std::ranges::copy_if(all, std::back_inserter(found), [&](const Path& file) {
    const auto is_hidden = [](const Path& part) {
      return part.native().starts_with('.') || part.native().starts_with("__");
    };
    return file.native().starts_with(prefix) && kind_of(file) != FileKind::kUnknown &&
           !describes_the_data(file) && std::ranges::none_of(file, is_hidden);
  });
  return found;
}

// The same rows are often there in several formats, so a split takes its commonest.
void keep_one_format(Files& files) {
  std::map<Path, int64_t> votes;
  for (const Path file : files) votes[file.extension()] += 2;
  if (votes.contains(".parquet")) ++votes[".parquet"];
  const auto best = std::ranges::max_element(votes, {}, [](auto& vote) { return vote.second; });
  std::erase_if(files, [&](const Path& file) { return file.extension() != best->first; });
}

FilesBySplit splits_by_name(const Files& files, const Path& folder) {
  FilesBySplit sharded, worded;
  for (const std::string& file : files) {
    const Path inner = folder.empty() ? Path(file) : Path(file).lexically_relative(folder);
    if (glob_matches("data/*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9]*", inner)) {
      const std::string name = inner.filename();
      sharded[name.substr(0, name.find('-'))].push_back(file);
    }
    if (const std::optional<Split> split = split_of(inner))
      worded[std::string(name_of(*split))].push_back(file);
  }
  if (!sharded.empty()) return sharded;
  return worded.empty() ? FilesBySplit{{"train", files}} : worded;
}

// `patterns` is one, a list of them, or a list of {split, path}.
void add_matches(const YAML::Node& patterns, const Files& files, const Path& folder,
                 const std::string& split, FilesBySplit& splits) {
  const auto add = [&](const YAML::Node& pattern, const std::string& to) {
    const std::string whole = (folder / pattern.as<std::string>()).lexically_normal();
    std::ranges::copy_if(files, std::back_inserter(splits[to]),
                         [&](const std::string& file) { return glob_matches(whole, file); });
  };
  if (patterns.IsScalar()) return add(patterns, split);
  for (const YAML::Node& entry : patterns) {
    if (entry.IsScalar()) {
      add(entry, split);
      continue;
    }
    const auto own = entry["split"].as<std::string>();
    if (entry["path"].IsScalar()) add(entry["path"], own);
    for (const YAML::Node& pattern : entry["path"]) add(pattern, own);
  }
}

// The `configs` in the YAML between a card's first two lines of dashes.
std::map<std::string, YAML::Node> configs_in(const std::string& card) {
  std::map<std::string, YAML::Node> configs;
  const size_t start = card.find_first_not_of(" \t\n"), end = card.find("\n---", start);
  if (end == std::string::npos || card.substr(start, 3) != "---") return configs;
  const YAML::Node header = YAML::Load(card.substr(start, end - start));
  if (!header.IsMap()) return configs;
  for (const YAML::Node& config : header["configs"])
    configs.emplace(config["config_name"].as<std::string>(), config);
  return configs;
}

template <class Map>
std::string some_keys_of(const Map& map) {
  constexpr size_t kNamed = 30;
  std::vector<std::string> names;
  for (const auto& entry : map | std::views::take(kNamed)) names.push_back(entry.first);
  return fmt::format("{}{}", fmt::join(names, ", "), map.size() > kNamed ? " and more" : "");
}

}  // namespace

std::string HubDataset::repository_in(const std::string& name) {
  return DatasetName(name).repository;
}

HubDataset::HubDataset(const std::string& name) : name_(name) {
  const DatasetName parts(name);
  config_ = parts.config;
  split_ = parts.split;
  repository_ = HubRepository::named(
      "dataset", parts.repository + (parts.revision.empty() ? "" : "@" + parts.revision));
  if (!repository_) refuse("{}: write hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION].", name);
  if (split_.find('[') != std::string::npos)
    refuse("{}: for a split's first records, add ::first=1000 or ::first=10% after it.", name);
  find_commit();
  try {
    find_splits();
  } catch (const YAML::Exception& error) {
    refuse("{}: the `configs` of its README.md can't be read: {}. Download the files instead.",
           name, error.msg);
  }
}

void HubDataset::find_commit() {
  commit_ = repository_->known_commit();
  const bool is_cached = !commit_.empty() && exists(repository_->cache().tree(commit_));
  if (HubRepository::is_offline()) {
    if (is_cached) return;
    refuse("{} is not in the cache. Unset HF_HUB_OFFLINE to fetch it.", name_);
  }
  try {
    commit_ = repository_->find_commit(kCardFile, is_cached);
    is_online_ = true;
  } catch (const Error&) {
    if (!is_cached) throw;
    note_once(
        fmt::format("{} could not be checked on the hub, so the cached copy is used.", name_));
  }
}

void HubDataset::find_splits() {
  const Files all = repository_->list(commit_);
  const std::map<std::string, YAML::Node> configs =
      configs_in(std::ranges::binary_search(all, std::string(kCardFile[0]))
                     ? read_text(fetch_file(kCardFile[0]), 16 * kMiB)
                     : "");
  Path folder = config_;  // Without configs, as in the hub's own conversions to Parquet.
  std::optional<YAML::Node> patterns;
  if (!configs.empty()) {
    const auto chosen = std::ranges::find_if(configs, [&](const auto& entry) {
      const auto& [own, config] = entry;
      if (!config_.empty()) return own == config_;
      return configs.size() == 1 || own == "default" || config["default"].template as<bool>(false);
    });
    if (chosen == configs.end()) {
      refuse("{}: name one of its configs, as in hf:{}/{}. They are {}.", name_,
             repository_in(name_), configs.begin()->first, some_keys_of(configs));
    }
    const YAML::Node& config = chosen->second;
    folder = config["data_dir"].as<std::string>("");
    if (config["data_files"]) patterns = config["data_files"];
  }
  if (patterns) {
    add_matches(*patterns, data_files_in(all, ""), folder, "train", splits_);
  } else {
    splits_ = splits_by_name(data_files_in(all, folder), folder);
  }
  std::erase_if(splits_, [](const auto& split) { return split.second.empty(); });
  if (splits_.empty()) {
    refuse(
        "{} has no data files of a kind that weft reads. If a script loads it, try the hub's "
        "conversion: hf:{}/CONFIG@refs/convert/parquet.",
        name_, repository_in(name_));
  }
  for (auto& [split, files] : splits_) keep_one_format(files);
}

// "train", or else the only one that is named like it, such as "train_sft".
std::optional<std::string> HubDataset::own_name_of(Split split) const {
  if (std::string plain(name_of(split)); splits_.contains(plain)) return plain;
  Files alike;
  for (const auto& [name, files] : splits_) {
    if (split_of(name) == split) alike.push_back(name);
  }
  return alike.size() == 1 ? std::optional(alike[0]) : std::nullopt;
}

std::vector<Path> HubDataset::fetch(Split wanted) {
  std::string name = split_;
  if (name.empty()) {
    std::set<std::optional<Split>> present;
    for (const Split split : {Split::kTrain, Split::kValidation, Split::kTest}) {
      if (own_name_of(split)) present.insert(split);
    }
    if (const std::optional<Split> chosen = choose_split(present, wanted)) {
      name = own_name_of(*chosen).value_or("");
      note_once(fmt::format("{}: taking its {} split.", name_, name));
    }
  }
  const auto found = splits_.find(name);
  if (found == splits_.end())
    refuse("{}: name one of its splits, after a colon. They are {}.", name_, some_keys_of(splits_));
  std::vector<Path> paths;
  for (const std::string& file : found->second) paths.push_back(fetch_file(file));
  // Only now, so that a download which breaks off leaves the older snapshot in use.
  repository_->remember(commit_);
  return paths;
}

Path HubDataset::fetch_file(const std::string& file) {
  const HubCache& cache = repository_->cache();
  if (!cache.has(commit_, file) && !is_online_)
    refuse("{}: its {} is not in the cache. Run again where the hub can be reached.", name_, file);
  if (!repository_->fetch(commit_, file)) fail("{} lists {}, and doesn't give it.", name_, file);
  return cache.snapshot(commit_) / file;
}

}  // namespace weft
