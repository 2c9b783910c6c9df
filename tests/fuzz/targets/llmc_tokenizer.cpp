// The input is llm.c's tokenizer file. Its tokens must decode to UTF-8.

#include <numeric>

#include "fuzz/targets.h"
#include "text/tokenizer.h"
#include "text/tokenizer_files.h"
#include "text/utf8.h"

void weft::fuzz::llmc_tokenizer(std::string_view bytes) {
  const InputFile input(bytes);
  if (!is_llmc_tokenizer(input.path)) refuse("the input is another kind of file");
  const Tokenizer loaded = Tokenizer::load(input.path);
  std::vector<int32_t> ids(loaded.size());
  std::iota(ids.begin(), ids.end(), 0);
  const std::string text = loaded.decode(ids);
  if (utf8::valid_size(text) < text.size()) fail("the text is not UTF-8");
}
