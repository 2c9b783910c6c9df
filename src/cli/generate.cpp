#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "session/text_generator.h"
#include "core/error.h"
#include "text/conversation.h"

namespace weft::cli {
namespace {

class Generate : public Command {
 public:
  void declare(Options& options) override {
    options_.declare(options);
    options.add("--prompt", prompt_, "The text to continue");
    options.flag("--chat", as_message_,
                 "Make the prompt a user's message, through the chat template");
  }

  int run() override {
    if (!as_message_ && (options_.chat.file || !options_.chat.arguments.empty()))
      refuse("without --chat, the prompt goes through no chat template. Add --chat.");
    Speaker speaker(options_);
    const Tokens prompt = as_message_ ? encode_message(speaker) : encode_text(speaker);
    speaker.require_room_for(prompt);
    speaker.load(std::ssize(prompt) + options_.max_tokens);
    const Speaker::Reply reply = speaker.continue_from(prompt, !json);
    print(
        speaker.with_seed(
            {{"text", reply.text}, {"ids", reply.ids}, {"stop", reply.stop}, {"prompt", prompt_}}),
        "");
    return 0;
  }

 private:
  Tokens encode_message(Speaker& speaker) const {
    const Json message = {{"role", "user"}, {"content", prompt_}};
    return speaker.reply_in_turns().prompt({.messages = Json::array({message})});
  }

  Tokens encode_text(const Speaker& speaker) const {
    const Tokenizer& tokenizer = speaker.tokenizer();
    if (!prompt_.empty()) return tokenizer.encode(prompt_, {.add_special = true});
    const std::optional<int32_t> start = tokenizer.bos() ? tokenizer.bos() : tokenizer.eos();
    if (!start) refuse("this tokenizer has no token to start from. Give a --prompt.");
    return {*start};
  }

  SpeakerOptions options_;
  std::string prompt_;
  bool as_message_ = false;
};

}  // namespace

std::unique_ptr<Command> generate_command() { return std::make_unique<Generate>(); }

}  // namespace weft::cli
