#pragma once

// One repository in the cache that huggingface_hub keeps:
//   models--OWNER--NAME/refs/REVISION            holds a commit's hash
//                       blobs/ETAG               a file's bytes
//                       blobs/ETAG.*incomplete   its first bytes, during or after a download
//                       snapshots/COMMIT/FILE    a link to a blob
//                       .no_exist/COMMIT/FILE    says that the commit has no such file
//                       trees/COMMIT.json        lists the commit's files
//   .locks/models--OWNER--NAME/ETAG.lock         held while a blob is downloaded
// A dataset's folder begins with `datasets`.

#include <string>

#include "core/files.h"

namespace weft {

// HF_HOME, or its default.
Path hub_home();

// Letters, digits, '_', '-' and '.', but not a leading '.': safe as a file's name.
bool is_plain_name(std::string_view name);
bool is_commit(std::string_view revision);

// The hub's ETag is a large file's SHA-256, and a small file's id in Git. False if `file` has other
// contents than such an ETag says.
bool matches_etag(const Path& file, const std::string& etag);

class HubCache {
 public:
  HubCache(std::string_view kind, std::string repository);

  // The commit that `revision` last stood for, or "".
  std::string commit_of(const std::string& revision) const;
  void remember(const std::string& revision, const std::string& commit) const;

  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  Path tree(const std::string& commit) const { return folder_ / "trees" / (commit + ".json"); }
  bool has(const std::string& commit, const std::string& file) const;
  bool lacks(const std::string& commit, const std::string& file) const;
  void remember_lack(const std::string& commit, const std::string& file) const;

  Path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  // Waits for any other download of this blob. The lock lasts until the file is closed.
  File lock(const std::string& etag) const;
  // This process's own partial file for a blob, with whatever an abandoned download had received.
  // It is never shared, because on some cluster file systems the lock excludes nobody.
  File open_partial(const std::string& etag) const;
  void link(const std::string& commit, const std::string& file, const std::string& etag) const;

 private:
  Path folder_;
};

}  // namespace weft
