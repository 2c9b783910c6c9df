#include "core/publish.h"

#include <fcntl.h>
#include <sys/file.h>

#include <random>
#include <sstream>

#include "core/error.h"
#include "core/units.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftSuffix = ".partial";
constexpr size_t kDraftDigits = 8;
// A draft is renamed to this once it is complete. From then on, any process that finds it finishes
// publishing it.
constexpr char kCommitted[] = ".publishing";
// A file in the draft that lists the marker's name and then the files to remove, one on each line.
constexpr char kPlan[] = ".plan";

// The kernel releases a lock when its process ends, so a draft that can be locked is abandoned. An
// empty one may not have been locked yet.
void remove_abandoned_drafts(const Path& folder, const std::string& prefix) {
  std::error_code ignored;
  for (const Path& other : fs::directory_iterator(folder, ignored)) {
    const std::string name = other.filename();
    if (!name.starts_with(prefix) || !name.ends_with(kDraftSuffix) ||
        name.size() != prefix.size() + kDraftDigits + kDraftSuffix.size() ||
        fs::is_empty(other, ignored))
      continue;
    try {
      const File draft(other, fs::is_directory(other) ? O_RDONLY | O_DIRECTORY : O_RDWR);
      if (flock(draft.descriptor(), LOCK_EX | LOCK_NB) == 0) fs::remove_all(other, ignored);
    } catch (const InputError&) {
      continue;  // It belongs to another user, or has just been published.
    }
  }
}

File lock_folder(const Path& folder) {
  File lock(folder, O_RDONLY | O_DIRECTORY);
  flock(lock.descriptor(), LOCK_EX);
  return lock;
}

// A plan may have come with a downloaded model, so it must not touch anything outside its folder.
void require_inside(const Path& folder, const Path& name) {
  const Path place = fs::weakly_canonical((folder / name).parent_path()) / name.filename();
  if (place == fs::canonical(folder) / name && name.is_relative() && name.filename() != "..")
    return;
  refuse("{} names a file outside its folder, so weft didn't write it. Remove it.",
         (folder / kCommitted).string());
}

// May be repeated after a kill at any point. The folder must be locked.
void carry_out_plan(const Path& folder) {
  const Path draft = folder / kCommitted;
  std::istringstream plan(fs::exists(draft / kPlan) ? read_file(draft / kPlan, kMiB) : "");
  if (std::string marker; std::getline(plan, marker) && fs::exists(draft / marker)) {
    std::vector<Path> leaving = {marker}, arriving;
    for (std::string name; std::getline(plan, name);) leaving.emplace_back(name);
    for (const auto& entry : fs::recursive_directory_iterator(draft)) {
      const Path name = entry.path().lexically_relative(draft);
      if (entry.is_regular_file() && name != marker && name != kPlan) arriving.push_back(name);
    }
    // Deleting a large file is slow. Holding the old files open defers that until the new ones are
    // in place.
    std::vector<File> replaced;
    for (const std::vector<Path>& names : {leaving, arriving}) {
      for (const Path& name : names) {
        require_inside(folder, name);
        require_inside(folder, kCommitted / name);
        if (fs::is_regular_file(folder / name)) replaced.emplace_back(folder / name, O_PATH);
      }
    }
    for (const Path& name : leaving) fs::remove(folder / name);
    for (const Path& name : arriving) {
      make_folder((folder / name).parent_path());
      fs::rename(draft / name, folder / name);
    }
    rename_durably(draft / marker, folder / marker);
  }
  fs::remove_all(draft);
}

}  // namespace

File create_draft(const Path& path, bool is_folder) {
  if (std::error_code absent; fs::is_other(fs::status(path, absent)))
    refuse("{} is a pipe or a device. Name an ordinary file.", path.string());
  const Path folder = path.has_parent_path() ? path.parent_path() : ".";
  const std::string prefix = fmt::format(".{:.200}.", path.filename().string());
  remove_abandoned_drafts(folder, prefix);
  const Path name =
      folder / fmt::format("{}{:08x}{}", prefix, std::random_device()(), kDraftSuffix);
  if (is_folder) make_folder(name);
  File draft(name, is_folder ? O_RDONLY | O_DIRECTORY : O_WRONLY | O_CREAT | O_EXCL);
  flock(draft.descriptor(), LOCK_EX);
  return draft;
}

Publication::Publication(const Path& folder) : folder_(folder), was_new_(!fs::exists(folder)) {
  make_folder(folder);
  draft_.emplace(create_draft(folder / "result", true));
}

Publication::~Publication() {
  std::error_code ignored;
  fs::remove_all(draft(), ignored);
  if (was_new_) fs::remove(folder_, ignored);  // Only if it is empty.
}

void Publication::publish(const Path& marker,
                          const std::function<std::vector<Path>(const Path&)>& earlier) {
  const File lock = lock_folder(folder_);
  carry_out_plan(folder_);
  std::string plan = marker.string() + "\n";
  for (const Path& name : earlier(folder_)) {
    if (!fs::exists(draft() / name)) plan += name.string() + "\n";
  }
  write_file(draft() / kPlan, plan);
  rename_durably(draft(), folder_ / kCommitted);
  carry_out_plan(folder_);
}

void finish_publishing(const Path& folder) {
  if (std::error_code not_a_folder; !fs::exists(folder / kCommitted, not_a_folder)) return;
  const File lock = lock_folder(folder);
  carry_out_plan(folder);
}

}  // namespace weft
