#pragma once

#include <string>

#include "core/files.h"

namespace weft {

// Each includes the ones before. Optional files, the tokenizer's among them, come when they exist.
enum class Need { kConfig, kTokenizer, kWeights };

// An existing path as it is. Anything else is a hub name, with an optional @revision, of a model or
// a PEFT adapter, and gives its folder in the cache that huggingface_hub uses too.
Path resolve_model(const std::string& name, Need need);

}  // namespace weft
