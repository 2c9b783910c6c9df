#pragma once

// Multimodal models, whose config.json wraps a text model's settings in `text_config`. Weft
// computes that text model alone.

#include <string_view>

#include "model/settings.h"

namespace weft {

struct Wrapper {
  std::string_view name;    // Its model_type.
  std::string_view family;  // The text model's.
  bool takes_any_family;    // If so, text_config's own model_type decides.
  bool ties;                // Its class's default for tie_word_embeddings.
  // What its published files have in place of kWrappedBody.
  std::string_view published_body;
};

// The prefix of the text model's modules in every wrapper's class.
inline constexpr std::string_view kWrappedBody = "model.language_model.";

inline constexpr Wrapper kWrappers[] = {
    {"gemma3", "gemma3_text", false, true, "language_model.model."},
    {"gemma4", "gemma4_text", false, true, kWrappedBody},
    {"gemma4_unified", "gemma4_unified_text", false, true, kWrappedBody},
    {"mistral3", "mistral", true, true, "language_model.model."},
    {"qwen3_5", "qwen3_5_text", false, false, kWrappedBody},
    {"qwen3_5_moe", "qwen3_5_moe_text", false, false, kWrappedBody},
};

// Null if `json` is not the config.json of one of those.
const Wrapper* wrapper_of(const Settings& json);

// The config.json that the text model would have alone, which is `json` itself if that is no
// wrapper's.
Settings text_settings(const Settings& json);

// Whether a wrapper's two levels disagree on tying the head, where its own level ties. Transformers
// then ties it only if the files have no head.
bool files_decide_tying(const Settings& json);

// `json` with `value` for one of the text model's settings.
Settings with_text_setting(const Settings& json, const std::string& key, const Json& value);

}  // namespace weft
