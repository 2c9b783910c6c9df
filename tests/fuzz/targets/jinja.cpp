// The input is a chat template. What it renders must be UTF-8.

#include "fuzz/targets.h"
#include "text/jinja/template.h"
#include "text/replies.h"
#include "text/utf8.h"

void weft::fuzz::jinja(std::string_view bytes) {
  using namespace weft::jinja;
  const auto message = [](const char* role, Tags tags) {
    return Entries{{Text("role"), Text(role)}, {Text("content"), Text(" é\n\"a\" b", tags)}};
  };
  const Items messages = {message("user", kFromPrompt), message("assistant", kFromReply)};
  const Template program(bytes, "input");
  const Text text = program.render({{"messages", messages}, {"tools", None{}}},
                                   {.limits = {.steps = 20000, .text_bytes = 1 << 16},
                                    .marks_pass = [](const auto& item) { return bool(item); }});
  if (utf8::valid_size(text.bytes()) < text.size()) fail("the text is not UTF-8");
  Tokenizer::Located tokens;  // Each byte is a token.
  for (size_t i = 0; i < text.size(); ++i) {
    tokens.ids.push_back(static_cast<unsigned char>(text.bytes()[i]));
    tokens.places.push_back({i, i + 1});
  }
  assistant_mask(text, tokens, {.header = "a:\nb", .end_ids = {'.'}}, false);
}
