#include "serve/server.h"

#include "serve/listener.h"
#include "serve/routes.h"
#include "session/text_generator.h"

namespace weft::serve {
namespace {

constexpr int64_t kSpareConnections = 1024;  // For idle clients, and those that get an error.

struct Lineup {
  std::vector<std::string> names;    // The model's, and then the adapters'.
  std::vector<std::string> folders;  // The adapters'.
};

Lineup lineup_of(const JobConfig& config, const ServerOptions& options) {
  Lineup lineup{{options.name.empty() ? config.model.name : options.name}};
  for (const std::string& given : options.adapters) {
    const size_t equals = given.find('=');
    if (equals == 0 || equals == std::string::npos || equals + 1 == given.size())
      refuse("--adapter {}: write NAME=DIR, where clients ask for NAME as the model.", given);
    std::string name = given.substr(0, equals);
    if (std::ranges::count(lineup.names, name) > 0)
      refuse("--adapter {}: another model has the name {}. Choose a new one.", given, name);
    lineup.names.push_back(std::move(name));
    lineup.folders.push_back(given.substr(equals + 1));
  }
  return lineup;
}

}  // namespace

struct Server::State {
  State(const JobConfig& config, const ServerOptions& options, LogSink sink)
      : access(options.access),
        lineup(lineup_of(config, options)),
        socket(access.listen()),
        address(socket.own_end()),
        generator(config, std::move(sink), lineup.folders),
        engine(generator.load_to_serve(options.context)),
        catalogue{.defaults =
                      default_sampling(config.generation, generator.files(), generator.prompter()),
                  .seed = generator.prompter().seed(),
                  .context = engine.settings().context},
        loop(engine, options.queue, metrics) {
    for (int32_t i = 0; i < std::ssize(lineup.names); ++i) {
      catalogue.models.emplace_back(lineup.names[i], generator.prompter(i - 1), config.generation,
                                    catalogue.context);
    }
  }

  Access access;
  Lineup lineup;
  Socket socket;
  Endpoint address;
  TextGenerator generator;
  Engine& engine;
  Catalogue catalogue;
  ServerMetrics metrics;
  EngineLoop loop;
};

Server::Server(const JobConfig& config, const ServerOptions& options, LogSink sink)
    : state_(std::make_unique<State>(config, options, std::move(sink))) {
  const EngineSettings& sizes = state_->engine.settings();
  const Sampling& usual = state_->catalogue.defaults;
  note("Up to {} replies at once, in contexts of {} tokens, with a cache of {}.", sizes.sequences,
       sizes.context, sizes.cache_tokens);
  note("By default: temperature {}, top_k {}, top_p {}, min_p {}, repetition_penalty {}.",
       usual.temperature, usual.top_k, usual.top_p, usual.min_p, usual.repetition_penalty);
}

Server::~Server() = default;

std::string Server::url() const {
  const std::string& host = state_->address.host;
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return fmt::format("http://{}:{}/v1", is_ipv6 ? "[" + host + "]" : host, port());
}

int Server::port() const { return state_->address.port; }

std::vector<std::string> Server::names() const { return state_->lineup.names; }

void Server::run(const std::function<bool()>& should_stop) {
  State& state = *state_;
  Routes routes(state.access, state.catalogue, state.loop, state.metrics);
  const Listener listener(std::move(state.socket), routes,
                          state.loop.capacity() + kSpareConnections);
  while (!should_stop()) state.loop.turn();
  listener.close();
  note("Finishing the requests that have begun.");
  while (!listener.is_done()) state.loop.turn();
}

}  // namespace weft::serve
