#include "cli/train.h"

#include <csignal>
#include <nlohmann/json.hpp>

#include "session/layout_choice.h"
#include "cli/commands.h"
#include "cli/data_options.h"
#include "core/error.h"
#include "data/listing.h"
#include "session/session.h"

namespace weft::cli {
namespace {

class Train : public TrainCommand {
 public:
  void declare(Options& options) override {
    model_.declare(options);
    options.add("--out", out_, "The folder for the model, its checkpoints and metrics").required();
    options.flag("--tensorboard", run_.tensorboard, "Also write event files, in --out");
    declare_ranks(options);

    options.section("Data");
    declare_data_options(options, run_.data);
    options.add("--add-tokens", model_.new_tokens, "New special tokens, whose rows are trained");
    options.flag("--no-shuffle", in_order_, "Take the rows in file order");

    options.section("Steps");
    step_.declare(options, true);
    arrangement_.declare(options);
    options.add("--steps", run_.steps, "Stop after this many steps").within(1);
    options
        .add("--epochs", run_.epochs,
             "Stop after this many passes over the data (default: 1, or up to 3 over few examples)")
        .within(1e-9, 1e6);

    options.section("Optimizer");
    options.add("--lr", run_.lr, "The peak learning rate (default: by the kind of run)")
        .within(0, 1e38);
    options.choice<Decay>("--schedule", run_.decay,
                          {{name_of(Decay::kConstant), Decay::kConstant},
                           {name_of(Decay::kLinear), Decay::kLinear},
                           {name_of(Decay::kCosine), Decay::kCosine},
                           {name_of(Decay::kWsd), Decay::kWsd}},
                          "How the rate decays");
    options
        .add("--warmup", run_.warmup,
             "Steps to reach the peak or, below 1, their share (default: 3%, or 0 if constant)")
        .within(0);
    options.add("--min-lr", run_.min_lr, "What the rate decays toward").within(0);
    options.add("--beta1", optimizer_.beta1, "AdamW's decay of the mean").within(0, 0.9999999);
    options.add("--beta2", optimizer_.beta2, "AdamW's decay of the variance").within(0, 0.9999999);
    options.add("--eps", optimizer_.eps, "AdamW's epsilon").within(1e-30);
    options.add("--weight-decay", optimizer_.weight_decay, "On matrices, not norms or biases")
        .within(0);
    options.add("--clip", optimizer_.clip, "The largest gradient norm; 0 is no clipping")
        .within(0, 1e38);
    options.add("--dpo-beta", dpo_beta_, "How closely DPO holds to the reference").within(1e-9);

    options.section("Validation");
    options.add("--eval-data", run_.eval_files, "Files to validate on");
    options.add("--eval-split", run_.eval_split, "Or the fraction of --data to hold out")
        .within(0, 0.9);
    options
        .add("--eval-every", run_.eval_every,
             "Steps between validations (default: a tenth of the run)")
        .within(1);
    options.add("--eval-steps", run_.eval_steps, "Validate on no more than this many steps' rows")
        .within(1);
    options.flag("--keep-best", run_.keep_best, "Write the model of the lowest validation loss");
    options.add("--patience", run_.patience, "Stop after so many validations without a better loss")
        .within(0);

    options.section("Checkpoints");
    options.add("--save-every", run_.save_every, "Steps between checkpoints; 0 is only the last")
        .within(0);
    options.add("--keep", run_.keep, "How many checkpoints to keep").within(0);
    options.flag("--resume", run_.resume,
                 "Go on from the newest whole checkpoint, if there is one");
    options.flag("--new-data", run_.new_data, "Let --resume go on although the data has changed");
    options.flag("--overwrite", run_.overwrite, "Replace what an earlier run left in --out");
  }

  Request request() const override {
    if (!run_.eval_files.empty() && run_.eval_split > 0)
      refuse("give --eval-data or --eval-split, not both.");
    if ((run_.keep_best || run_.patience > 0) && !has_validation())
      refuse("--keep-best and --patience go by validation. Add --eval-data or --eval-split.");
    if (run_.warmup > 1 && run_.warmup != std::floor(*run_.warmup))
      refuse("--warmup {}: give a whole number of steps, or a share below 1.", *run_.warmup);
    arrangement_.check(step_);
    require_stored_base(model_.from_scratch, step_.lora_rank);
    for (const std::string& source : {model_.model, model_.tokenizer})
      require_apart(source, "model");
    for (const std::vector<std::string>& sources : {run_.data.files, run_.eval_files}) {
      for (const Path source : sources) {
        const bool is_pattern = source.filename().string().find_first_of("*?") != std::string::npos;
        require_apart(is_pattern ? "." / source.parent_path() : source, "data");
      }
    }
    if (std::error_code missing;
        run_.data.chat_template &&
        std::filesystem::equivalent(*run_.data.chat_template, Path(out_) / "chat_template.jinja",
                                    missing))
      refuse("--chat-template {} is a file that the run writes. Give a copy from elsewhere.",
             *run_.data.chat_template);
    return {model_, device_, step_, arrangement_, run_, out_, ranks()};
  }

  std::optional<Json> train_rank(Rendezvous* rendezvous) override {
    request();
    device_.trace.summary = Path(out_) / RunFolder::kProfile;
    ModelFiles files = model_.open();
    require_stored_base(model_.from_scratch, files.lora.rank);
    for (const Path& source : {files.path, files.adapter_folder, files.tokenizer_folder})
      require_apart(source, "model");
    if (!files.checkpoint.empty())
      require_apart(std::filesystem::canonical(files.checkpoint).parent_path().parent_path(),
                    "checkpoint");
    Job job(device_, rendezvous);
    arrangement_.begin(job, step_, files.config);
    run_.out = out_;
    run_.from_scratch = model_.from_scratch;
    run_.trainer = step_.settings(files, device_.dtype(job.backend()));
    run_.trainer.optimizer = optimizer_;
    run_.trainer.dpo_beta = dpo_beta_;
    if (files.lora.rank == 0) files.require_tokenizer_fits();
    fit_data_to(files, step_, run_.data);
    run_.data.seed = model_.seed.value_or(0);
    run_.data.shuffle = !in_order_;
    run_.wishes = step_.wishes;
    if (const std::optional<int64_t> rows = arrangement_.global_batch)
      run_.wishes = {.batch = ceil_div(*rows, job.world().size())};

    Run run(files, run_, job.backend(), job.world());
    TrainerSettings& settings = run.prepare(step_.plans_itself() ? nullptr : &job.groups());
    const std::optional<double> predicted = arrangement_.apply(job, step_, settings);
    Json result = run.train(job.groups(), predicted);
    return job.leads() ? std::optional(std::move(result)) : std::nullopt;
  }

  void run_rank(Rendezvous* rendezvous) override {
    std::signal(SIGPIPE, SIG_IGN);  // A run outlives whatever reads its progress.
    const std::optional<Json> last = train_rank(rendezvous);
    if (!last) return;
    const Json& line = *last;
    std::string text;
    for (const char* key : {"step", "loss", "eval_loss"}) {
      if (!line.contains(key) || !line[key].is_number()) continue;
      text += fmt::format("{}{} {:.6g}", text.empty() ? "" : ", ", key, line[key].get<double>());
    }
    print(line, text);
  }

 private:
  bool has_validation() const {
    if (!run_.eval_files.empty() || run_.eval_split > 0) return true;
    try {
      return !files_of_split(run_.data.files, Split::kValidation).empty();
    } catch (const InputError&) {
      return false;  // A cluster's data need not be here.
    }
  }

  void require_apart(const Path& source, std::string_view what) const {
    if (std::error_code missing; std::filesystem::equivalent(source, out_, missing))
      refuse("--out {} is the {}'s own folder. Choose another, so that the two aren't mixed.", out_,
             what);
  }

  ModelOptions model_;
  StepOptions step_;
  Arrangement arrangement_;
  RunOptions run_;
  OptimizerSettings optimizer_;
  std::string out_;
  double dpo_beta_ = TrainerSettings().dpo_beta;
  bool in_order_ = false;
};

}  // namespace

std::unique_ptr<TrainCommand> make_train_command() { return std::make_unique<Train>(); }
std::unique_ptr<Command> train_command() { return make_train_command(); }

}  // namespace weft::cli
