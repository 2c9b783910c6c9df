#pragma once

#include "formats/gguf.h"

namespace weft {

// A GGUF file's tokenizer.* keys, chat template included, for an embedding of `vocab` rows.
GgufMetadata gguf_tokenizer(const Path& folder, int64_t vocab);

}  // namespace weft
