#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/ranked_command.h"
#include "core/terminal.h"
#include "session/evaluation.h"

namespace weft::cli {
namespace {

class Eval : public RankedCommand {
 public:
  void declare(Options& options) override {
    options.take(job_options(config_), {"Model", "Data", "Steps", "Device", "Ranks"});
  }

  void run_rank(Rendezvous* rendezvous) override {
    const auto [loss, tokens] = evaluate_model(config_, standard_error_sink(), rendezvous);
    if (!leads(rendezvous)) return;
    const double perplexity = std::exp(loss);
    print({{"loss", loss}, {"perplexity", perplexity}, {"tokens", tokens}},
          fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens", loss, perplexity, tokens));
  }
};

}  // namespace

std::unique_ptr<Command> eval_command() { return std::make_unique<Eval>(); }

}  // namespace weft::cli
