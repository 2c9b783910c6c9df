#include "formats/hub.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <thread>

#include "core/error.h"
#include "core/input.h"
#include "core/log.h"
#include "formats/http.h"
#include "formats/hub_cache.h"
#include "formats/safetensors.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

constexpr int kAttempts = 5;
constexpr int64_t kLongestWait = 600;    // Seconds. The hub counts requests over five minutes.
constexpr long kPatienceWhenCached = 3;  // Seconds.
constexpr char kConfigFile[] = "config.json";
constexpr char kAdapterConfigFile[] = "adapter_config.json";

struct HubName {
  std::string repository;
  std::string revision;
};

HubName parse_name(const std::string& name) {
  const auto all_plain = [](const Path& path) {
    return !path.empty() &&
           std::ranges::all_of(path, [](const Path& part) { return is_plain_name(part.native()); });
  };
  const size_t at = name.find('@');
  HubName parsed{name.substr(0, at), at == std::string::npos ? "main" : name.substr(at + 1)};
  if (!all_plain(parsed.repository) || !all_plain(parsed.revision) ||
      std::ranges::count(parsed.repository, '/') > 1 || name.ends_with(".bin")) {
    refuse("{}: there is no such file or folder. Check the path, or give a hub name: OWNER/MODEL.",
           name);
  }
  return parsed;
}

bool is_on(const char* variable) {
  std::string value = setting(variable);
  for (char& letter : value) letter = std::tolower(static_cast<unsigned char>(letter));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

long seconds_in(const char* variable) {
  const double seconds = std::strtod(setting(variable).c_str(), nullptr);
  return seconds > 0 ? std::lround(std::clamp(seconds, 1.0, 3600.0)) : 10;
}

std::string endpoint() {
  const std::string address = setting("HF_ENDPOINT");
  return address.empty() ? "https://huggingface.co"
                         : address.substr(0, address.find_last_not_of('/') + 1);
}

std::string shown_endpoint() { return without_login(endpoint()); }

// As in huggingface_hub, this variable also disables HF_TOKEN.
constexpr char kNoImplicitToken[] = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

std::string token() {
  if (is_on(kNoImplicitToken)) return "";
  std::string text = setting("HF_TOKEN");
  if (text.empty()) text = setting("HUGGING_FACE_HUB_TOKEN");
  Path file = setting("HF_TOKEN_PATH");
  if (file.empty()) file = hub_home() / "token";
  if (text.empty() && access(file.c_str(), R_OK) == 0) text = read_text(file, 64 * kKiB);
  std::erase_if(text, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return text;
}

// Waits before another attempt, for as long as the hub asks. False if there should be none.
bool back_off(const HttpResponse& answer, int failures) {
  const std::optional<int64_t> asked = answer.seconds_to_wait();
  if (!answer.worth_retrying() || failures >= kAttempts || asked > kLongestWait) return false;
  std::chrono::milliseconds pause((answer.status == 429 ? 1000 : 125) << failures);
  if (asked) pause = std::chrono::seconds(*asked + 1);
  if (asked || answer.status == 429) {
    note("{} is limiting requests. Waiting {} s.", shown_endpoint(), pause.count() / 1000);
  }
  std::this_thread::sleep_for(pause);
  return true;
}

bool wraps_text_model(const Path& config) {
  return MappedFile(config).bytes().find("\"text_config\"") != std::string_view::npos;
}

// Calls `get` for every file that `need` covers; `get` returns whether the file is now in `folder`.
// Returns the first required file that is missing, or "".
std::string gather(Need need, const Path& folder,
                   const std::function<bool(const std::string&)>& get) {
  const bool adapter = get(kAdapterConfigFile);
  if (!get(kConfigFile) && !adapter) return kConfigFile;
  get("generation_config.json");
  if (need == Need::kConfig) return "";
  for (const char* file : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja", "additional_chat_templates/tool_use.jinja"}) {
    get(file);
  }
  if (!adapter && wraps_text_model(folder / kConfigFile)) {
    get("chat_template.json");
    for (const char* file : kProcessorFiles) get(file);
  }
  if (need == Need::kTokenizer) return "";
  const char* weights = adapter ? "adapter_model.safetensors" : kWeightsFile;
  if (get(weights)) return "";
  if (adapter || !get(kWeightsIndexFile)) return weights;
  for (const auto& [tensor, shard] : read_weights_index(folder / kWeightsIndexFile)) {
    if (!get(shard)) return shard;
  }
  return "";
}

// One repository on the hub, and its downloads into the cache.
class Remote {
 public:
  Remote(const HubName& name, const HubCache& cache)
      : name_(name), cache_(cache), http_(endpoint(), token()) {}

  // The commit that the revision points to now. A caller with a cached copy to fall back on passes
  // `hasty`, for a short timeout and no retries.
  std::string find_commit(bool hasty) {
    HttpResponse answer = ask(name_.revision, kConfigFile, hasty);
    if (answer.status == 404) answer = ask(name_.revision, kAdapterConfigFile, hasty);
    if (!is_found(answer)) report(answer, kConfigFile);
    std::string commit = answer.header("x-repo-commit");
    if (!is_commit(commit))
      fail("{} names no commit, so it is not a hub. Check HF_ENDPOINT.", shown_endpoint());
    return commit;
  }

  bool has(const std::string& commit, const std::string& file) {
    return is_found(ask(commit, file));
  }

  // False if the commit has no such file.
  bool fetch(const std::string& commit, const std::string& file) {
    if (cache_.has(commit, file)) return true;
    if (cache_.lacks(commit, file)) return false;
    const HttpResponse answer = ask(commit, file);
    if (answer.status == 404) {
      if (answer.header("x-error-code") == "EntryNotFound") cache_.remember_lack(commit, file);
      return false;
    }
    if (!is_found(answer)) report(answer, file);

    // A large file lies elsewhere, and the hub's redirect describes it.
    const auto linked_or = [&](const char* linked, const char* own) {
      return answer.header(answer.headers.contains(linked) ? linked : own);
    };
    std::string etag = linked_or("x-linked-etag", "etag");
    if (etag.starts_with("W/")) etag.erase(0, 2);
    std::erase(etag, '"');
    const std::string size = linked_or("x-linked-size", "content-length");
    if (!is_plain_name(etag) || size.empty()) {
      fail("{} gives no usable ETag or size for {}. Check HF_ENDPOINT.", shown_endpoint(), file);
    }
    const File lock = cache_.lock(etag);
    for (int attempt = 1; !fs::exists(cache_.blob(etag)); ++attempt) {
      File partial = cache_.open_partial(etag);
      download(url_of(commit, file), file, std::strtoll(size.c_str(), nullptr, 10), partial);
      partial.sync();
      if (matches_etag(partial.path(), etag)) {
        rename_durably(partial.path(), cache_.blob(etag));
        break;
      }
      fs::remove(partial.path());
      if (attempt == 2) {
        fail(
            "{} of {} arrived damaged twice: its hash is not the one that {} gives. "
            "Check any proxy or mirror, and run again.",
            file, name_.repository, shown_endpoint());
      }
      note("{} of {} arrived damaged, so it is downloaded again.", file, name_.repository);
    }
    cache_.link(commit, file, etag);
    return true;
  }

 private:
  static bool is_found(const HttpResponse& answer) {
    return answer.ok() || (answer.status / 100 == 3 && answer.headers.contains("x-linked-size"));
  }

  std::string url_of(const std::string& revision, const std::string& file) const {
    return fmt::format("{}/{}/resolve/{}/{}", endpoint(), name_.repository, url_escaped(revision),
                       url_escaped(file));
  }

  HttpResponse ask(const std::string& revision, const std::string& file, bool hasty = false) {
    const long patience = seconds_in("HF_HUB_ETAG_TIMEOUT");
    for (int attempt = 1;; ++attempt) {
      HttpResponse answer =
          http_.send({.url = url_of(revision, file),
                      .patience_s = hasty ? std::min(patience, kPatienceWhenCached) : patience,
                      .final_header = "x-linked-size"});
      if (answer.status == 401 && http_.has_token()) {
        http_.drop_token();  // It may have expired, and a public model needs none.
        token_refused_ = true;
        continue;
      }
      // A hub that doesn't answer at all is seldom there a moment later.
      if (hasty || (answer.status == 0 && attempt > 1) || !back_off(answer, attempt)) return answer;
    }
  }

  // Extends `partial` to the whole file.
  void download(const std::string& url, const std::string& file, int64_t size, File& partial) {
    const auto cut_to = [&](int64_t length) {
      if (ftruncate(partial.descriptor(), length) != 0)
        fail("{}: cannot write.", partial.path().string());
    };
    if (partial.size() > size) cut_to(0);
    ProgressLine progress;
    const auto receive = [&](int64_t offset, std::string_view bytes) {
      const int64_t end = offset + std::ssize(bytes);
      if (end > size) {
        cut_to(0);
        fail("{} sent more of {} than its {} bytes. Check HF_ENDPOINT.", shown_endpoint(), file,
             size);
      }
      if (offset == 0) cut_to(0);
      partial.write(bytes);
      progress.update(fmt::format("Downloading {} of {}: {} of {}", file, name_.repository,
                                  format_bytes(end), format_bytes(size)),
                      size >= 8 * kMiB && (offset == 0 || end == size));
    };
    for (int failures = 0; partial.size() < size;) {
      const int64_t had = partial.size();
      HttpResponse answer = http_.send({url, seconds_in("HF_HUB_DOWNLOAD_TIMEOUT"), had, receive});
      if (partial.size() == size) break;
      if (answer.ok()) answer.trouble = "the file ended early";
      failures = partial.size() > had ? 1 : failures + 1;
      if (!back_off(answer, failures)) report(answer, file);
    }
  }

  [[noreturn]] void report(const HttpResponse& answer, const std::string& file) const {
    const std::string& model = name_.repository;
    const std::string code = answer.header("x-error-code");
    const std::string about_token =
        is_on(kNoImplicitToken) ? fmt::format(" No token was sent, as {} is set.", kNoImplicitToken)
        : token_refused_ ? " Your token was not accepted. If it has expired, run `hf auth login`."
                         : "";
    if (code == "GatedRepo") {
      refuse("{} is gated. Accept its terms at {}/{}, and set HF_TOKEN to your access token.{}",
             model, shown_endpoint(), model, about_token);
    }
    if (answer.status == 429) {
      fail("{} is limiting requests, so {} of {} could not be fetched. Run again later.{}",
           shown_endpoint(), file, model,
           http_.has_token() ? "" : " With HF_TOKEN, the limit is higher.");
    }
    if (code == "RevisionNotFound") {
      refuse("{} has no revision {}. Name a branch, a tag or a commit.", model, name_.revision);
    }
    if (code == "EntryNotFound") {
      refuse("{} has no {}. Choose a model in Transformers' format.", model, file);
    }
    if (answer.status == 401 || answer.status == 403 || answer.status == 404) {
      refuse(
          "{} is neither a local folder nor a model that {} serves ({}). Check the spelling; a "
          "private model needs HF_TOKEN.{}",
          model, shown_endpoint(), answer.describe(), about_token);
    }
    fail(
        "{} is not a local folder, and its {} could not be fetched from {}: {}. "
        "Check the name and the network and run again; a download resumes where it stopped.",
        model, file, shown_endpoint(), answer.describe());
  }

  const HubName& name_;
  const HubCache& cache_;
  HttpClient http_;
  bool token_refused_ = false;
};

}  // namespace

Path resolve_model(const std::string& name, Need need) {
  if (std::error_code unreadable; fs::exists(name, unreadable)) return name;
  const HubName hub_name = parse_name(name);
  const HubCache cache(hub_name.repository);
  const std::string known = cache.commit_of(hub_name.revision);
  const auto in_cache = [&](const std::string& file) { return cache.has(known, file); };
  const std::string uncached =
      known.empty() ? kConfigFile : gather(need, cache.snapshot(known), in_cache);

  if (is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")) {
    if (uncached.empty()) return cache.snapshot(known);
    refuse(
        "{} is not a local folder, and its {} is not in the cache. "
        "Unset HF_HUB_OFFLINE to fetch it.",
        name, uncached);
  }

  Remote remote(hub_name, cache);
  std::string commit;
  try {
    commit = remote.find_commit(uncached.empty());
  } catch (const Error&) {
    if (!uncached.empty()) throw;
    note_once(fmt::format("{} could not be checked on the hub, so the cached copy is used.", name));
    return cache.snapshot(known);
  }
  const std::string missing = gather(need, cache.snapshot(commit), [&](const std::string& file) {
    return remote.fetch(commit, file);
  });
  if (missing == kWeightsFile && (remote.has(commit, "pytorch_model.bin") ||
                                  remote.has(commit, "pytorch_model.bin.index.json"))) {
    refuse_pickled_weights(name);
  }
  if (!missing.empty())
    refuse("{} has no {}. Choose a model in Transformers' format.", name, missing);
  // Only now, so that a download which breaks off leaves the older snapshot in use.
  cache.remember(hub_name.revision, commit);
  return cache.snapshot(commit);
}

std::optional<std::string> hub_commit_of(const Path& folder) {
  const Path snapshot = (folder / "").lexically_normal().parent_path();
  const bool cached = snapshot.parent_path().filename() == "snapshots";
  if (!cached || !is_commit(snapshot.filename().native())) return {};
  return snapshot.filename().string();
}

}  // namespace weft
