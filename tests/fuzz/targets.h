#pragma once

// A target gives some bytes to one of weft's readers. It returns if the reader accepts them, and
// throws an InputError if it refuses them. Any other exception, and any crash, is a fault.

#include <string_view>

#include "core/error.h"
#include "core/files.h"

namespace weft::fuzz {

using Target = void(std::string_view bytes);

Target api_request, jinja, llmc_model, llmc_tokenizer, llmc_tokens, npy, records, rendezvous, reply,
    safetensors, schema, tokenizer, workbook;

inline bool accepts(Target* target, std::string_view bytes) try {
  target(bytes);
  return true;
} catch (const InputError&) {
  return false;
}

// For the readers that take a file.
struct InputFile {
  explicit InputFile(std::string_view bytes) { file.write(bytes); }

  File file = File::temporary();
  Path path = fmt::format("/proc/self/fd/{}", file.descriptor());
};

}  // namespace weft::fuzz
