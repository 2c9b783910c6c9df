#pragma once

#include <optional>
#include <string>

#include "core/files.h"

namespace weft {

// A multimodal model's. Weft only hands them on.
inline constexpr const char* kProcessorFiles[] = {
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"};

// Which files to download. Each level includes the ones before it. Optional files, such as the
// tokenizer's, are fetched if they exist.
enum class Need { kConfig, kTokenizer, kWeights };

// Returns an existing path unchanged. Anything else is taken as the hub name of a model or PEFT
// adapter, with an optional @revision, and resolves to its folder in huggingface_hub's cache.
Path resolve_model(const std::string& name, Need need);

// The commit of a folder that resolve_model() gave from the hub's cache. Nothing for other folders.
std::optional<std::string> hub_commit_of(const Path& folder);

}  // namespace weft
