#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/terminal.h"
#include "session/text_generator.h"

namespace weft::cli {
namespace {

class Chat : public Command {
 public:
  void declare(Options& options) override {
    options.add("--system", &system_, "A system prompt");
    options.add("--seq", &context_, "The most tokens of conversation that the model sees")
        .within(2, 1 << 24);
    options.take(job_options(config_),
                 {"--chat-template", "--template-arg", "Model", "Generation", "Device"});
  }

  int run() override {
    TextGenerator generator(config_, standard_error_sink());
    generator.begin_chat(context_);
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
        const std::string reply = generator.reply_to(messages, json ? nullptr : write_output).text;
        messages.push_back({{"role", "assistant"}, {"content", reply}});
      } catch (const InputError& error) {
        note("weft: that message is left out: {}", error.what());
        messages.erase(messages.size() - 1);
        status = 2;
      }
      if (!json) write_output("\n");
    }
    Json result = {{"messages", messages}};
    if (generator.seed()) result["seed"] = *generator.seed();
    if (json) print(result, "");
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

  JobConfig config_{.generation = {.max_tokens = 1024}};
  std::string system_;
  int64_t context_ = 4096;
};

}  // namespace

std::unique_ptr<Command> chat_command() { return std::make_unique<Chat>(); }

}  // namespace weft::cli
