// The input is a tokenizer file, and then, after a form feed, a text. The file must load or be
// refused, and cutting the text must not change its ids.

#include <cstdlib>

#include "core/error.h"
#include "text/tokenizer_files.h"

using namespace weft;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t end = std::min(size, input.find('\f'));
  const std::string_view text = input.substr(end);
  File file = File::temporary();
  file.write(input.substr(0, end));
  const Path path = fmt::format("/proc/self/fd/{}", file.descriptor());
  try {
    const Tokenizer tokenizer = Tokenizer::load(path);
    tokenizer.decode(std::vector{2, 1, 0});
    const std::vector<int32_t> ids = tokenizer.encode_located(text, {}).ids;
    tokenizer.decode(ids);

    const Pipeline pipeline = read_tokenizer_json(path);
    for (size_t from = 0; const auto cut = pipeline.find_cut(text, from, text.size());) {
      std::vector<int32_t> halves;
      pipeline.encode({text.substr(0, *cut)}, {halves});
      pipeline.encode({.text = text.substr(*cut), .start = Start::kContinued}, {halves});
      if (halves != ids) std::abort();
      from = *cut + 1;
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
