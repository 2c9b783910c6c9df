// The input is a tokenizer.json and then, after a form feed, a text. Cutting the text must not
// change its ids.

#include "fuzz/targets.h"
#include "text/tokenizer_files.h"

void weft::fuzz::tokenizer(std::string_view bytes) {
  const size_t end = std::min(bytes.size(), bytes.find('\f'));
  const InputFile input(bytes.substr(0, end));
  const std::string_view text = bytes.substr(end);
  const Tokenizer loaded = Tokenizer::load(input.path);
  loaded.decode(std::vector{2, 1, 0});
  const std::vector<int32_t> ids = loaded.encode_located(text, {}).ids;
  loaded.decode(ids);

  const Pipeline pipeline = read_tokenizer_json(input.path);
  for (size_t from = 0; const auto cut = pipeline.find_cut(text, from, text.size());) {
    std::vector<int32_t> halves;
    pipeline.encode({text.substr(0, *cut)}, {halves});
    pipeline.encode({.text = text.substr(*cut), .start = Start::kContinued}, {halves});
    if (halves != ids) fail("a cut at byte {} changes the ids", *cut);
    from = *cut + 1;
  }
}
