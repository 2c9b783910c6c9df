#pragma once

#include "pretrained/model_files.h"

namespace weft {

// The text of an Ollama Modelfile for the GGUF file `from`. Its template gives the same prompts as
// the model's own. Refuses one that does more than put fixed text between the messages.
std::string ollama_modelfile(const ModelFiles& files, const Path& from);

}  // namespace weft
