#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/terminal.h"
#include "session/text_generator.h"

namespace weft::cli {
namespace {

class Generate : public Command {
 public:
  void declare(Options& options) override {
    options.add("--prompt", &prompt_, "The text to continue");
    options.take(job_options(config_),
                 {"--chat", "--chat-template", "--template-arg", "Model", "Generation", "Device"});
    options["--chat"].help = "Make the prompt a user's message, through the chat template";
  }

  int run() override {
    TextGenerator generator(config_, standard_error_sink());
    const Reply reply = generator.complete(prompt_, json ? nullptr : write_output);
    Json result = {
        {"text", reply.text}, {"ids", reply.ids}, {"stop", reply.stop()}, {"prompt", prompt_}};
    if (generator.seed()) result["seed"] = *generator.seed();
    print(result, "");
    return 0;
  }

 private:
  JobConfig config_;
  std::string prompt_;
};

}  // namespace

std::unique_ptr<Command> generate_command() { return std::make_unique<Generate>(); }

}  // namespace weft::cli
