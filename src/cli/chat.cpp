#include <unistd.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/line_editor.h"
#include "core/error.h"
#include "core/stop_signals.h"
#include "core/terminal.h"
#include "session/text_generator.h"

namespace weft::cli {
namespace {

volatile std::sig_atomic_t reply_is_interrupted = 0;

Path chat_history_file() {
  const char *state = std::getenv("XDG_STATE_HOME"), *home = std::getenv("HOME");
  if (state != nullptr && *state == '/') return Path(state) / "weft/chat-history";
  return home != nullptr && *home == '/' ? Path(home) / ".local/state/weft/chat-history" : Path();
}

std::optional<std::string> read_piped_line() {
  std::string line;
  if (!std::getline(std::cin, line)) return {};
  if (line.ends_with('\r')) line.pop_back();
  return line;
}

class Chat : public Command {
 public:
  void declare(Options& options) override {
    options.add("--system", &system_, "A system prompt");
    options.add("--seq", &context_, "The most tokens of conversation that the model sees")
        .within(2, 1 << 24);
    options.add("--no-history", &no_history_, "Keep no file of the messages that you type");
    options.take(job_options(config_),
                 {"--chat-template", "--template-arg", "Model", "Generation", "Device"});
  }

  int run() override {
    TextGenerator generator(config_, standard_error_sink());
    generator.begin_chat(context_);
    std::optional<LineEditor> editor;
    if (isatty(STDIN_FILENO) != 0) {
      editor.emplace(no_history_ ? Path() : chat_history_file());
      handle_signal(SIGINT, [](int) { reply_is_interrupted = 1; });
      note("Type a message. Ctrl-C stops a reply, /reset starts over, and /exit or Ctrl-D ends.");
    }

    Json messages = opening();
    int status = 0;
    while (const std::optional<std::string> line = editor ? editor->read() : read_piped_line()) {
      if (*line == "/exit") break;
      if (*line == "/reset") messages = opening();
      if (*line == "/reset" || line->empty()) continue;
      messages.push_back({{"role", "user"}, {"content", *line}});
      reply_is_interrupted = 0;
      try {
        const Reply reply = generator.reply_to(messages, json ? nullptr : write_output,
                                               [] { return reply_is_interrupted != 0; });
        messages.push_back({{"role", "assistant"}, {"content", reply.text}});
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

  JobConfig config_{.generation = {.max_tokens = 1024}};
  std::string system_;
  int64_t context_ = 4096;
  bool no_history_ = false;
};

}  // namespace

std::unique_ptr<Command> chat_command() { return std::make_unique<Chat>(); }

}  // namespace weft::cli
