#pragma once

#include <span>
#include <vector>

#include "formats/http.h"
#include "formats/hub_cache.h"

namespace weft {

// One model or dataset on the hub, and its downloads into the cache.
class HubRepository {
 public:
  // `kind` is "model" or "dataset". Nothing unless `name` is NAME or OWNER/NAME, with an optional
  // @REVISION.
  static std::optional<HubRepository> named(std::string_view kind, const std::string& name);
  static bool is_offline();

  const HubCache& cache() const { return cache_; }
  // The commit that the revision stood for when remember() was last called, or "".
  std::string known_commit() const { return cache_.commit_of(revision_); }
  void remember(const std::string& commit) const { cache_.remember(revision_, commit); }

  // The commit that the revision points to now, by asking for each of `files` until one is there.
  // A caller with a cached copy to fall back on passes `hasty`, for a short timeout and no retries.
  std::string find_commit(std::span<const char* const> files, bool hasty);
  // The paths of all its files, sorted. They are cached too.
  std::vector<std::string> list(const std::string& commit);
  bool has(const std::string& commit, const std::string& file);
  // False if the commit has no such file.
  bool fetch(const std::string& commit, const std::string& file);

 private:
  HubRepository(std::string_view kind, std::string name, std::string revision);

  bool is_model() const { return kind_ == "model"; }
  std::string url_of(const std::string& revision, const std::string& file) const;
  // Retries, and with `body` it is a GET.
  HttpResponse ask(const std::string& url, bool hasty = false, std::string* body = nullptr);
  void download(const std::string& url, const std::string& file, int64_t size, File& partial);
  [[noreturn]] void report(const HttpResponse& answer, const std::string& file) const;

  std::string kind_, name_, revision_;
  HubCache cache_;
  HttpClient http_;
  bool token_refused_ = false;
};

}  // namespace weft
