#include <fmt/format.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "text/tokenizer.h"

namespace weft::cli {
namespace {

void for_each_input_block(const std::function<void(std::string_view)>& use) {
  std::vector<char> block(1 << 20);
  while (const size_t size = std::fread(block.data(), 1, block.size(), stdin)) {
    use({block.data(), size});
  }
  if (std::ferror(stdin) != 0) refuse("standard input can't be read.");
}

class Tokenize : public Command {
 public:
  void declare(Options& options) override {
    options.add("--model", model_, "A model folder, a hub name or a tokenizer.json").required();
    options.flag("--add-special", add_special_, "Add the tokens that start or end a text");
    options.flag("--special-as-text", special_as_text_, "Leave a typed special token as text");
    options.flag("--decode", decode_, "Read a JSON list of ids, and print their text");
  }

  int run() override {
    const Tokenizer tokenizer = Tokenizer::load(model_);
    if (decode_) {
      decode(tokenizer);
    } else {
      encode(tokenizer);
    }
    return 0;
  }

 private:
  // Ids are printed as they come, so the input may be of any length.
  void encode(const Tokenizer& tokenizer) const {
    StreamEncoder encoder(tokenizer,
                          {.add_special = add_special_, .parse_special = !special_as_text_});
    const std::string_view opening = json ? R"({"ids":[)" : "";
    const std::string_view separator = json ? "," : " ";
    std::vector<int32_t> ids;
    bool started = false;
    const auto flush = [&] {
      if (ids.empty()) return;
      write_output(fmt::format("{}{}", started ? separator : opening, fmt::join(ids, separator)));
      started = true;
      ids.clear();
    };
    for_each_input_block([&](std::string_view block) {
      encoder.feed(block, ids);
      flush();
    });
    encoder.finish(ids);
    flush();
    write_output(fmt::format("{}{}\n", started ? "" : opening, json ? "]}" : ""));
  }

  void decode(const Tokenizer& tokenizer) const {
    std::string input;
    for_each_input_block([&](std::string_view block) { input += block; });
    const Json list = parse_json(input, "standard input");
    std::vector<int32_t> ids;
    for (const Json& id : list) {
      if (!id.is_number_unsigned() || id >= tokenizer.size()) {
        refuse("standard input should be a list of ids below {}, and has {}.", tokenizer.size(),
               to_json_line(id).substr(0, 40));
      }
      ids.push_back(id);
    }
    const std::string text = tokenizer.decode(ids);
    print({{"text", text}}, text);
  }

  std::string model_;
  bool add_special_ = false;
  bool special_as_text_ = false;
  bool decode_ = false;
};

}  // namespace

std::unique_ptr<Command> tokenize_command() { return std::make_unique<Tokenize>(); }

}  // namespace weft::cli
