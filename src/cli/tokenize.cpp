#include <fmt/format.h>

#include <cstdio>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "data/open.h"
#include "formats/hub.h"
#include "formats/records.h"
#include "text/chat_template.h"
#include "text/conversation.h"

namespace weft::cli {
namespace {

Input standard_input() {
  return {"standard input", [](std::span<char> room) {
            const size_t size = std::fread(room.data(), 1, room.size(), stdin);
            if (std::ferror(stdin) != 0) refuse("standard input can't be read.");
            return size;
          }};
}

void for_each_input_block(const std::function<void(std::string_view)>& use) {
  Input input = standard_input();
  for (std::string_view block; !(block = input.peek()).empty(); input.skip(block.size()))
    use(block);
}

ChatTemplate::Encoded encode_record(const ChatTemplate& chat, const Record& record) {
  try {
    const Json fields = record.parse();
    if (!fields.is_object()) refuse("it should be a JSON object.");
    const auto flag = [&](const char* key) { return fields.value(key, Json()) == true; };
    const Json arguments = fields.value("chat_template_kwargs", Json());
    if (!arguments.is_object() && !arguments.is_null())
      refuse("\"chat_template_kwargs\" should be an object.");
    return chat.encode({fields.value("messages", Json()), fields.value("tools", Json()), arguments},
                       {.add_generation_prompt = flag("add_generation_prompt"),
                        .last_turn_only = flag("last_turn_only"),
                        .parse_special_in_content = flag("parse_special_in_content")});
  } catch (const InputError& error) {
    refuse("standard input line {}: {}", record.place, error.what());
  }
}

class Tokenize : public Command {
 public:
  void declare(Options& options) override {
    options.add("--model", &model_, "A model folder, a hub name or a tokenizer.json").required();
    options.add("--add-special", &add_special_, "Add the tokens that start or end a text");
    options.add("--special-as-text", &special_as_text_, "Leave a typed special token as text");
    options.add("--decode", &decode_, "Read a JSON list of ids, and print their text");
    options.add("--chat", &chat_,
                R"(Read lines of {"messages", "tools"}; print text, ids and mask)");
    options.add("--data", &config_.data.files,
                "Files to read in place of standard input; needs --out");
    options.add("--out", &shard_, "The llm.c token shard to write --data to");
    options.take(job_options(config_),
                 {"--chat-template", "--template-arg", "--columns", "--skip-bad"});
  }

  int run() override {
    if (config_.data.files.empty() != shard_.empty())
      refuse("--data and --out go together. Give both.");
    const Path model = resolve_model(model_, Need::kTokenizer);
    const Tokenizer tokenizer = Tokenizer::load(model);
    if (!shard_.empty()) {
      write_shard(tokenizer);
    } else if (decode_) {
      decode(tokenizer);
    } else if (chat_) {
      encode_chats(ChatTemplate::load(
          model, tokenizer, {config_.data.chat_template, config_.data.template_arguments}));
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
    print_verbatim({{"text", text}}, text);
  }

  static void encode_chats(const ChatTemplate& chat) {
    const Records records = json_records(as_text(standard_input()));
    while (const std::optional<Record> record = records()) {
      const ChatTemplate::Encoded encoded = encode_record(chat, *record);
      write_output(fmt::format("{{\"text\":{},\"ids\":[{}],\"mask\":[{}]}}\n",
                               to_json_line(encoded.text), fmt::join(encoded.ids, ","),
                               fmt::join(encoded.learned, ",")));
    }
  }

  void write_shard(const Tokenizer& tokenizer) {
    if (decode_ || chat_ || add_special_ || special_as_text_) {
      refuse("with --data, only --columns and --skip-bad apply. Leave the other options out.");
    }
    config_.data.model_folder = resolve_model(model_, Need::kTokenizer);
    config_.data.vocab_size = tokenizer.size();
    const DataReport report = write_token_shard(config_.data, shard_);
    print({{"tokens", report.tokens}, {"examples", report.examples}, {"skipped", report.skipped()}},
          fmt::format("{}: {} tokens", shard_, report.tokens));
  }

  std::string model_;
  JobConfig config_;
  std::string shard_;
  bool chat_ = false;
  bool add_special_ = false;
  bool special_as_text_ = false;
  bool decode_ = false;
};

}  // namespace

std::unique_ptr<Command> tokenize_command() { return std::make_unique<Tokenize>(); }

}  // namespace weft::cli
