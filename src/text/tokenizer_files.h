#pragma once

#include "core/json.h"
#include "text/pipeline.h"

namespace weft {

// A JSON object of at most 256 MiB.
SortedJson read_tokenizer_object(const Path& path);

// From the contents of a tokenizer.json. Refuses whatever changes ids and is not implemented.
Pipeline build_pipeline(const SortedJson& spec, const Path& source);
Pipeline read_tokenizer_json(const Path& path);

// A folder's tokenizer.json, changed by its other files as Transformers' AutoTokenizer changes it.
Pipeline read_tokenizer_folder(const Path& folder);

// A folder's tokenizer_config.json with the special tokens that Transformers would fill in.
SortedJson read_tokenizer_config(const Path& folder);
// Rewrites the tokenizer_config.json that was copied from `folder` to `out`, if Transformers would
// otherwise read it differently from weft. That happens when it names the wrong class, or depends
// on a config.json that isn't copied. Also corrects the tokenizer.json of some Mistral models.
void write_tokenizer_config(const Path& folder, const Path& out, bool leaves_model_config);
// Whether the folder's tokenizer would behave the same beside a config.json of model_type `family`.
bool keeps_its_stages(const Path& folder, const std::string& family);
// The text of each bos_token, eos_token and so on in such a config.
std::vector<std::pair<std::string, std::string>> named_tokens(const SortedJson& config);

bool is_llmc_tokenizer(const Path& path);
Pipeline read_llmc_tokenizer(const Path& path);

}  // namespace weft
