// fetch_model NAME config|tokenizer|weights: the hub client alone, for tests/python/test_hub.py.

#include "core/error.h"
#include "formats/hub.h"

int main(int argc, char** argv) {
  using namespace weft;
  if (argc != 3) return 2;
  const std::string_view word = argv[2];
  const Need need =
      word == "config" ? Need::kConfig : (word == "tokenizer" ? Need::kTokenizer : Need::kWeights);
  try {
    fmt::print("{}", resolve_model(argv[1], need).string());
    return 0;
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
  }
}
