#pragma once

// Results appear atomically: they are written under a hidden name and then renamed. AtomicFile does
// this for one file, and Publication for several files in a folder.

#include <functional>
#include <optional>
#include <vector>

#include "core/files.h"

namespace weft {

// Creates a file or a folder beside `path`, under a name that no other process has, and holds a
// lock on it. Removes those that killed processes left for the same path.
File create_draft(const Path& path, bool is_folder);

// Files that replace an earlier result in a folder together. Other files there stay.
class Publication {
 public:
  explicit Publication(const Path& folder);
  Publication(const Publication&) = delete;
  // Without publish(), the folder is left as it was.
  ~Publication();

  // Where to write the files.
  const Path& draft() const { return draft_->path(); }

  // `marker` is the file by which readers recognize a complete result. The old one is removed first
  // and the new one is moved in last, so no reader sees a mixture. `earlier` lists the files of a
  // folder's earlier result, which are removed.
  void publish(const Path& marker, const std::function<std::vector<Path>(const Path&)>& earlier);

 private:
  Path folder_;
  bool was_new_;
  std::optional<File> draft_;
};

// Completes a publication whose process was killed between its renames, if there is one.
void finish_publishing(const Path& folder);

}  // namespace weft
