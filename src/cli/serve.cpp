#include <fmt/format.h>
#include <sys/resource.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/stop_signals.h"
#include "core/terminal.h"
#include "serve/server.h"

namespace weft::cli {
namespace {

// A request holds two descriptors, and the usual soft limit is 1,024.
void allow_many_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

class Serve : public Command {
 public:
  void declare(Options& options) override {
    serve::Access& access = options_.access;
    options.add("--host", &access.host,
                "The address to listen on. Any but loopback needs a key in WEFT_API_KEY");
    options.add("--port", &access.port, "0 takes a free one").within(0, 65535);
    options.add("--name", &options_.name, "What clients call the model (default: --model)");
    options.add("--adapter", &options_.adapters, "NAME=DIR, a LoRA adapter to serve as NAME");
    options
        .add("--seq", &options_.context,
             "The most tokens of a prompt and its reply (default: the model's, or what fits)")
        .within(2, 1 << 24);
    options.add("--queue", &options_.queue, "How many replies may wait; more are answered with 429")
        .within(0, 1 << 16);
    options.add("--allow-origin", &access.origins,
                "A site whose pages may call the server, such as http://localhost:3000");
    options.take(job_options(config_),
                 {"--chat-template", "--template-arg", "Model", "Generation", "Engine", "Device"});
    options["--max-tokens"].help = "The most new tokens that a request gets";
    options["--temperature"].help = "For requests that give none (default: the model's, or 1)";
  }

  int run() override {
    if (const char* key = std::getenv("WEFT_API_KEY")) options_.access.key = key;
    allow_many_descriptors();
    serve::Server server(config_, options_, standard_error_sink());
    const StopSignals signals;
    print({{"url", server.url()}, {"port", server.port()}, {"models", server.names()}},
          fmt::format("Serving {} at {}", fmt::join(server.names(), ", "), server.url()));
    server.run([] {
      if (!StopSignals::requested()) return false;
      handle_signal(SIGINT, SIG_DFL);  // A further Ctrl-C doesn't wait for the requests.
      return true;
    });
    return 0;
  }

 private:
  JobConfig config_{.generation = {.max_tokens = 1 << 24}};
  serve::ServerOptions options_;
};

}  // namespace

std::unique_ptr<Command> serve_command() { return std::make_unique<Serve>(); }

}  // namespace weft::cli
