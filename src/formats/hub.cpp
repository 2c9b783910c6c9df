#include "formats/hub.h"

#include "core/error.h"
#include "core/log.h"
#include "formats/hub_repository.h"
#include "formats/safetensors.h"

namespace weft {
namespace {

constexpr char kConfigFile[] = "config.json";
constexpr char kAdapterConfigFile[] = "adapter_config.json";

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

}  // namespace

Path resolve_model(const std::string& name, Need need) {
  if (std::error_code unreadable; std::filesystem::exists(name, unreadable)) return name;
  std::optional<HubRepository> named = HubRepository::named("model", name);
  if (!named || name.ends_with(".bin")) {
    refuse("{}: there is no such file or folder. Check the path, or give a hub name: OWNER/MODEL.",
           name);
  }
  HubRepository& remote = *named;
  const HubCache& cache = remote.cache();
  const std::string known = remote.known_commit();
  const auto in_cache = [&](const std::string& file) { return cache.has(known, file); };
  const std::string uncached =
      known.empty() ? kConfigFile : gather(need, cache.snapshot(known), in_cache);

  if (HubRepository::is_offline()) {
    if (uncached.empty()) return cache.snapshot(known);
    refuse(
        "{} is not a local folder, and its {} is not in the cache. "
        "Unset HF_HUB_OFFLINE to fetch it.",
        name, uncached);
  }

  std::string commit;
  try {
    commit = remote.find_commit(std::array<const char*, 2>{kConfigFile, kAdapterConfigFile},
                                uncached.empty());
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
  remote.remember(commit);
  return cache.snapshot(commit);
}

std::optional<std::string> hub_commit_of(const Path& folder) {
  const Path snapshot = (folder / "").lexically_normal().parent_path();
  const bool cached = snapshot.parent_path().filename() == "snapshots";
  if (!cached || !is_commit(snapshot.filename().native())) return {};
  return snapshot.filename().string();
}

}  // namespace weft
