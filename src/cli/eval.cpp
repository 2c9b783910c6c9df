#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/ranked_command.h"
#include "core/terminal.h"
#include "session/evaluation.h"
#include "session/task_evaluation.h"

namespace weft::cli {
namespace {

class Eval : public RankedCommand {
 public:
  void declare(Options& options) override {
    config_.generation.max_tokens = GenerationOptions::kTokensToScore;
    const Options job = job_options(config_);
    options.take(job, {"Model", "Data", "Steps", "Scoring"});
    options.section("Scoring");
    options.add("--out", &out_, "The file for the wrong replies (default: a new one in $TMPDIR)");
    options.take(job, {"Prompts", "Generation", "Engine", "Device", "Ranks"});
  }

  void run_rank(Rendezvous* rendezvous) override {
    if (config_.scoring.any()) return score_replies(rendezvous);
    require_no_generation(config_);
    if (!out_.empty()) refuse("--out is for the wrong replies of a --metric. Add one.");
    const auto [loss, tokens, pairs] = evaluate_model(config_, standard_error_sink(), rendezvous);
    if (!leads(rendezvous)) return;
    if (pairs) return print_pairs(*pairs);
    const double perplexity = std::exp(loss);
    print({{"loss", loss}, {"perplexity", perplexity}, {"tokens", tokens}},
          fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens", loss, perplexity, tokens));
  }

 private:
  void score_replies(Rendezvous* rendezvous) const {
    const TaskEvaluation task = evaluate_task(config_, out_, standard_error_sink(), rendezvous);
    if (!leads(rendezvous)) return;
    std::string text = fmt::format("{}, over {} prompts", task.result.text(), task.prompts);
    if (task.skipped > 0) text += fmt::format(", without {} that were skipped", task.skipped);
    if (task.wrong > 0)
      text += fmt::format("\nwrong replies: {}, in {}", task.wrong, task.wrong_file.string());
    print(task.json(), text);
  }

  void print_pairs(const PairScores& s) const {
    print({{"accuracy", s.accuracy},
           {"accuracy_per_token", s.accuracy_per_token},
           {"chosen_logprob", s.chosen_logprob},
           {"rejected_logprob", s.rejected_logprob},
           {"pairs", s.pairs}},
          fmt::format(
              "accuracy {:.4f} ({:.4f} per token), log-probability {:.3f} chosen and {:.3f} "
              "rejected, over {} pairs",
              s.accuracy, s.accuracy_per_token, s.chosen_logprob, s.rejected_logprob, s.pairs));
  }

  std::string out_;
};

}  // namespace

std::unique_ptr<Command> eval_command() { return std::make_unique<Eval>(); }

}  // namespace weft::cli
