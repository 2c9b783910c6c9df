#include "data/listing.h"

#include <fmt/format.h>
#include <glob.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "data/folder.h"
#include "data/hub_dataset.h"
#include "data/mixture.h"
#include "data/splits.h"

namespace weft {
namespace {

constexpr size_t kMostNamed = 20;

// The files that one pattern expands to.
struct Listing {
  std::vector<Path> files;
  std::map<Path, Split> splits;  // Only for the files that belong to a split.
  std::map<std::string, std::vector<Path>> left_out;

  std::vector<Path> in(std::optional<Split> split) const {
    std::vector<Path> found;
    for (const Path& file : files) {
      const auto known = splits.find(file);
      if (known == splits.end() ? !split : known->second == split) found.push_back(file);
    }
    return found;
  }
};

std::vector<Path> matches_of(const std::string& pattern) {
  glob_t found{};
  glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE | GLOB_NOSORT, nullptr, &found);
  std::vector<Path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (paths.empty()) {
    const bool may_be_name =
        std::ranges::count(pattern, '/') == 1 && !Path(pattern).has_extension();
    refuse("{}: there is no such file or folder. Check the path{}.", pattern,
           may_be_name ? ", or for a dataset on the hub write hf:" + pattern : "");
  }
  std::ranges::sort(paths);
  return paths;
}

// The trailing components of `match`, from the one that the pattern's first wildcard matched.
Path wild_part(const std::string& pattern, const Path& match) {
  const size_t wildcard = pattern.find_first_of("*?[");
  if (wildcard == std::string::npos) return {};
  const std::vector<Path> parts(match.begin(), match.end());
  const auto count = 1 + std::ranges::count(pattern.substr(wildcard), '/');
  Path tail;
  for (auto i = std::max<int64_t>(0, std::ssize(parts) - count); i < std::ssize(parts); ++i) {
    tail /= parts[i];
  }
  return tail;
}

// Only the part of a path that the user didn't spell out can put a file in a split.
Listing list_pattern(const std::string& pattern) {
  std::error_code unreadable;
  const bool literal = std::filesystem::exists(pattern, unreadable);
  Listing listing;
  const auto add = [&](const Path& file, const Path& unspelled) {
    listing.files.push_back(file);
    if (const std::optional<Split> split = split_of(unspelled)) listing.splits[file] = *split;
  };
  for (const Path& match : literal ? std::vector<Path>{pattern} : matches_of(pattern)) {
    const Path wild = literal ? Path() : wild_part(pattern, match);
    if (!is_directory(match, unreadable)) {
      add(match, wild);
      continue;
    }
    const FolderContents contents = list_folder(match);
    for (const Path& file : contents.files) add(file, wild / file.lexically_relative(match));
    for (const auto& [reason, paths] : contents.left_out) {
      std::ranges::copy(paths, std::back_inserter(listing.left_out[reason]));
    }
  }
  // A glob such as test-*.jsonl has chosen its split already.
  if (!literal && listing.in(Split::kTrain).empty() && listing.in(std::nullopt).empty()) {
    listing.splits.clear();
  }
  // Documents are named by their subjects, so "dog-training.txt" among many others is not a train
  // split.
  const auto is_document = [](const Path& file) { return kind_of(file) == FileKind::kText; };
  if (std::ranges::count_if(listing.in(std::nullopt), is_document) > std::ssize(listing.splits)) {
    std::erase_if(listing.splits, [](const auto& entry) { return entry.second == Split::kTrain; });
  }
  return listing;
}

std::string names_in(const std::string& pattern, const std::vector<Path>& paths) {
  std::vector<std::string> names;
  for (const Path& path : std::span(paths).first(std::min(paths.size(), kMostNamed))) {
    names.push_back(path.native().starts_with(pattern) ? path.lexically_relative(pattern) : path);
  }
  const size_t more = paths.size() - names.size();
  return fmt::format("{}{}", fmt::join(names, ", "),
                     more > 0 ? fmt::format(" and {} more", more) : "");
}

std::vector<Path> take_split(const std::string& pattern, Split wanted) {
  const Listing listing = list_pattern(pattern);
  for (const auto& [reason, paths] : listing.left_out) {
    note_once(fmt::format("{}: left out as {}: {}.", pattern, reason, names_in(pattern, paths)));
  }
  if (listing.files.empty()) {
    refuse(
        "{} holds no .jsonl, .json, .csv, .tsv, .xlsx, .parquet, .arrow, .txt, .md or .bin file. "
        "Name the files.",
        pattern);
  }
  std::set<std::optional<Split>> present;
  for (const auto& [file, split] : listing.splits) present.insert(split);
  const std::optional<Split> chosen = choose_split(present, wanted);
  std::vector<Path> files = listing.in(chosen), others;
  if (files.empty()) {
    refuse("{} has no train split, only validation or test data: {}. To train on those, name them.",
           pattern, names_in(pattern, listing.files));
  }
  const std::set<Path> taken(files.begin(), files.end());
  std::ranges::copy_if(listing.files, std::back_inserter(others),
                       [&](const Path& file) { return !taken.contains(file); });
  if (others.empty()) return files;
  note_once(wanted == Split::kTrain
                ? fmt::format("{}: left out as not part of the train split: {}.", pattern,
                              names_in(pattern, others))
                : fmt::format("{}: evaluation takes the {} split alone: {}.", pattern,
                              name_of(chosen.value_or(wanted)), names_in(pattern, files)));
  return files;
}

bool is_on_hub(const std::string& place) {
  std::error_code unreadable;
  return place.starts_with(HubDataset::kPrefix) && !std::filesystem::exists(place, unreadable);
}

// Sources for which `files_of` gives nothing are left out.
std::vector<DataSource> sources_with(
    const std::vector<std::string>& patterns,
    const std::function<std::vector<Path>(const std::string& place)>& files_of) {
  std::vector<DataSource> parsed(patterns.size()), sources;
  std::ranges::transform(patterns, parsed.begin(), parse_source);
  const bool is_mixture = std::ranges::any_of(parsed, [](auto& one) { return !one.name.empty(); });
  std::set<std::string> names;
  for (DataSource& source : parsed) {
    if (source.weight.has_value() != parsed[0].weight.has_value())
      refuse("{} has no weight, and another source has. Give each one, as in FILE::weight=2.",
             (source.weight ? parsed[0] : source).place);
    if (is_mixture && source.name.empty()) source.name = source.place;
    if (is_mixture && !names.insert(source.name).second)
      refuse("two sources are called {}. Give one another, as in FILE::name=other.", source.name);
  }
  for (const DataSource& source : parsed) {
    const std::vector<Path> files = files_of(source.place);
    if (files.empty()) continue;
    if (is_mixture || sources.empty()) sources.push_back(source);
    std::ranges::copy(files, std::back_inserter(sources.back().files));
  }
  return sources;
}

}  // namespace

std::vector<DataSource> list_sources(const std::vector<std::string>& patterns, Split split) {
  if (patterns.empty()) refuse("there is no data. Name some with --data.");
  return sources_with(patterns, [&](const std::string& place) {
    return is_on_hub(place) ? HubDataset(place).fetch(split) : take_split(place, split);
  });
}

std::vector<Path> list_data_files(const std::vector<std::string>& patterns, Split split) {
  std::vector<Path> files;
  for (const DataSource& source : list_sources(patterns, split))
    std::ranges::copy(source.files, std::back_inserter(files));
  return files;
}

std::vector<DataSource> sources_of_split(const std::vector<std::string>& patterns, Split split) {
  return sources_with(patterns, [&](const std::string& place) {
    if (!is_on_hub(place)) return list_pattern(place).in(split);
    HubDataset dataset(place);
    return dataset.offers(split) ? dataset.fetch(split) : std::vector<Path>();
  });
}

std::vector<std::string> local_places(const std::vector<std::string>& patterns) {
  std::vector<std::string> places;
  for (const std::string& pattern : patterns) {
    if (std::string place = parse_source(pattern).place; !is_on_hub(place))
      places.push_back(std::move(place));
  }
  return places;
}

}  // namespace weft
