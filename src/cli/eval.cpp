#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/data_options.h"
#include "cli/ranked_command.h"
#include "core/error.h"
#include "data/open.h"
#include "train/feed.h"
#include "train/memory_plan.h"

namespace weft::cli {
namespace {

class Eval : public RankedCommand {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    declare_ranks(options);
    step_.declare(options, false);
    declare_data_options(options, data_);
  }

  void run_rank(Rendezvous* rendezvous) override {
    ModelFiles files = model_.open();
    Job job(device_, step_, files.config, rendezvous);
    TrainerSettings settings = step_.settings(files, device_.dtype(job.backend()));
    fit_data_to(files, step_, data_);
    const std::unique_ptr<Dataset> data = open_dataset(data_);
    if (data->objective() == Objective::kDpo) {
      refuse(
          "--data has preference pairs, whose loss needs a reference model. Give them to train as "
          "--eval-data, or pass --objective sft for the chosen replies' loss.");
    }
    settings.learns = false;
    settings.row_tokens = data->row_tokens();
    fit_to_memory(settings, step_.wishes, job.groups(), job.backend().info());
    const MemoryPlan memory = require_memory(settings, job.groups().place, job.backend().info());
    Trainer trainer(job.backend(), job.groups(), settings, memory.arena);
    model_.load_weights(files, trainer.model().store());

    const Totals totals = Feed(*data, trainer, 0, false).evaluate(data->rows());
    const double loss = totals.mean_loss();
    if (!std::isfinite(loss))
      fail("{}: the loss is not finite. Check the model's weights.", model_.model);
    const auto tokens = static_cast<int64_t>(totals.supervised);
    if (job.leads()) {
      print({{"loss", loss}, {"perplexity", std::exp(loss)}, {"tokens", tokens}},
            fmt::format("loss {:.4f}, perplexity {:.2f}, over {} tokens", loss, std::exp(loss),
                        tokens));
    }
  }

 private:
  ModelOptions model_;
  StepOptions step_;
  DataOptions data_{.split = Split::kTest, .shuffle = false, .keep_tail = true};
};

}  // namespace

std::unique_ptr<Command> eval_command() { return std::make_unique<Eval>(); }

}  // namespace weft::cli
