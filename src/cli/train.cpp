#include <csignal>

#include "cli/commands.h"
#include "cli/ranked_command.h"
#include "core/stop_signals.h"
#include "core/terminal.h"
#include "session/session.h"

namespace weft::cli {
namespace {

class Train : public RankedCommand {
 public:
  void declare(Options& options) override { add_training_options(options, config_); }

  void run_rank(Rendezvous* rendezvous) override {
    std::signal(SIGPIPE, SIG_IGN);  // A run outlives whatever reads its progress.
    const Outcome outcome = train(rendezvous);
    outcome.fail_if_stopped("a signal");
    if (!leads(rendezvous)) return;
    const Json& line = outcome.metrics;
    std::string text;
    for (const auto& [key, value] : line.items()) {
      const bool is_shown = key == "step" || key == (line.contains("reward") ? "reward" : "loss") ||
                            (key.starts_with("eval_") && key != "eval_cut_off");
      if (!is_shown || !value.is_number()) continue;
      text += fmt::format("{}{} {:.6g}", text.empty() ? "" : ", ", key, value.get<double>());
    }
    print(line, text);
  }

 private:
  Outcome train(Rendezvous* rendezvous) const {
    Session session(config_, {standard_error_sink(), StopSignals::requested}, rendezvous);
    // Until here there is nothing to save, so a signal ends the process.
    const StopSignals signals;
    while (!session.done()) session.step();
    return session.finish();
  }
};

}  // namespace

std::unique_ptr<Command> train_command() { return std::make_unique<Train>(); }

}  // namespace weft::cli
