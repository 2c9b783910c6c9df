#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "session/text_generator.h"
#include "core/error.h"
#include "core/log.h"
#include "text/conversation.h"

namespace weft::cli {
namespace {

class Chat : public Command {
 public:
  void declare(Options& options) override {
    options_.declare(options);
    options.add("--system", system_, "A system prompt");
    options.add("--seq", context_, "The most tokens of conversation that the model sees")
        .within(2, 1 << 24);
  }

  int run() override {
    Speaker speaker(options_);
    const ChatTemplate chat = speaker.reply_in_turns();
    speaker.load(context_);
    const bool interactive = isatty(STDIN_FILENO) != 0;
    if (interactive)
      note("Type a message. /reset forgets the conversation, and /exit or Ctrl-D ends it.");

    Json messages = opening();
    int status = 0;
    for (std::string line; read_line(line, interactive) && line != "/exit";) {
      if (line == "/reset") messages = opening();
      if (line == "/reset" || line.empty()) continue;
      messages.push_back({{"role", "user"}, {"content", line}});
      try {
        const std::string reply =
            speaker.continue_from(recent_turns(chat, messages, speaker.capacity()), !json).text;
        messages.push_back({{"role", "assistant"}, {"content", reply}});
      } catch (const InputError& error) {
        note("weft: that message is left out: {}", error.what());
        messages.erase(messages.size() - 1);
        status = 2;
      }
      if (!json) write_output("\n");
    }
    if (json) print(speaker.with_seed({{"messages", messages}}), "");
    return status;
  }

 private:
  Json opening() const {
    Json messages = Json::array();
    if (!system_.empty()) messages.push_back({{"role", "system"}, {"content", system_}});
    return messages;
  }

  static bool read_line(std::string& line, bool interactive) {
    if (interactive) std::cerr << "> ";
    if (!std::getline(std::cin, line)) return false;
    if (line.ends_with('\r')) line.pop_back();
    return true;
  }

  // The prompt, less its oldest exchanges if they leave no room for a reply.
  Tokens recent_turns(const ChatTemplate& chat, Json messages, int64_t capacity) const {
    const int64_t room = capacity - std::min(options_.max_tokens, capacity / 2);
    const int64_t first = system_.empty() ? 0 : 1;
    while (true) {
      Tokens prompt = chat.prompt({.messages = messages});
      if (std::ssize(prompt) <= room || std::ssize(messages) == first + 1) return prompt;
      note_once("the conversation has outgrown --seq, so its oldest turns are left out");
      messages.erase(messages.begin() + first, messages.begin() + first + 2);
    }
  }

  SpeakerOptions options_{.max_tokens = 1024};
  std::string system_;
  int64_t context_ = 4096;
};

}  // namespace

std::unique_ptr<Command> chat_command() { return std::make_unique<Chat>(); }

}  // namespace weft::cli
