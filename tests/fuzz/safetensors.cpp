// The input is a weights file or a token shard. Whatever is accepted must lie inside it.

#include "formats/safetensors.h"

#include <cstdlib>

#include "core/error.h"
#include "formats/llmc_tokens.h"

using namespace weft;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) try {
  const std::string_view bytes = bytes_of(std::span(data, size));
  File file = File::temporary();
  file.write(bytes);
  const Path path = fmt::format("/proc/self/fd/{}", file.descriptor());
  if (is_token_shard(path)) {
    if (read_token_shard(path).count > std::ssize(bytes)) std::abort();
    return 0;
  }
  for (const auto& [name, stored] : read_safetensors(path)) {
    const Tensor tensor = stored.tensor();
    if (bytes.find({tensor.data<char>(), static_cast<size_t>(tensor.bytes())}) == bytes.npos) {
      std::abort();
    }
  }
  return 0;
} catch (const InputError&) {
  return 0;
}
