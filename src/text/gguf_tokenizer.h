#pragma once

#include "formats/gguf.h"

namespace weft {

// A GGUF file's keys for a tokenizer, chat template included, for an embedding of `vocab` rows.
// Generation stops at `end_tokens`, and at those that the tokenizer and the template name.
GgufMetadata gguf_tokenizer(const Path& folder, int64_t vocab,
                            const std::vector<int32_t>& end_tokens);

}  // namespace weft
