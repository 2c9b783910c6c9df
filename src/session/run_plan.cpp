#include "session/run_plan.h"

#include <fmt/format.h>
#include <sys/stat.h>

#include <set>

#include "core/error.h"
#include "core/log.h"
#include "data/listing.h"
#include "data/open.h"
#include "data/row_length.h"
#include "formats/checksum.h"
#include "pretrained/new_tokens.h"
#include "session/job_checks.h"
#include "session/job_options.h"
#include "session/layout_choice.h"
#include "session/memory_fit.h"
#include "session/memory_options.h"
#include "session/model_setup.h"
#include "session/run_folder.h"
#include "session/step_size.h"
#include "session/teacher.h"
#include "text/tokenizer.h"
#include "train/agreement.h"

namespace weft {
namespace {

Datasets open_datasets(const JobConfig& config) {
  if (config.validation.split > 0) return open_split(config.data, config.validation.split);
  const std::vector<DataSource> sources =
      config.validation.files.empty() ? sources_of_split(config.data.files, Split::kValidation)
                                      : list_sources(config.validation.files, Split::kValidation);
  check_validation_options(config, !sources.empty());
  if (!sources.empty()) return open_with_validation(config.data, sources);
  return {open_dataset(config.data)};
}

// Has the rows of tokens that are new to the model start afresh, or trained with its adapter.
void adopt_new_tokens(const NewTokens& new_tokens, ModelFiles& model) {
  model.blank_tokens = new_tokens.blank;
  const bool is_adapter = model.lora.rank > 0;
  const std::vector<int32_t>& tokens = is_adapter ? new_tokens.all : new_tokens.blank;
  if (tokens.empty()) return;
  const auto add_to = [&](std::vector<int32_t>& rows) {
    const std::set<int32_t> trained(rows.begin(), rows.end());
    std::ranges::copy_if(tokens, std::back_inserter(rows),
                         [&](int32_t id) { return !trained.contains(id); });
  };
  const auto is_frozen = [&](const Weight& table) {
    return is_adapter && !model.lora.saves(table);
  };
  if (is_frozen(model.config.embedding())) add_to(model.lora.embedding_tokens);
  if (is_frozen(model.config.head()) && !model.config.tied) add_to(model.lora.head_tokens);

  constexpr size_t kNamed = 8;
  const Tokenizer tokenizer = Tokenizer::load(model.tokenizer_folder);
  std::vector<std::string_view> names;
  for (size_t i = 0; i < std::min(tokens.size(), kNamed); ++i)
    names.push_back(tokenizer.token(tokens[i]));
  note("these tokens are new to the model, so their rows {}: {}{}",
       is_adapter ? "are trained with the adapter" : "start afresh", fmt::join(names, " "),
       tokens.size() > kNamed ? fmt::format(" and {} more", tokens.size() - kNamed) : "");
}

// A checkpoint of version 1 has no choices: its run took the options given, or fixed defaults.
Choices choices_of_version_1(const JobConfig& config, const ModelConfig& model, int ranks) {
  const int64_t seq = config.data.seq.value_or(std::min(kUsualRowLength, model.max_positions));
  const int64_t batch = config.step.batch.value_or(4);
  Choices choices{.seq = seq,
                  .row_length = seq,
                  .step_rows = batch * config.step.accum.value_or(1) * ranks,
                  .batch = batch};
  // run.json was written just after the data was read.
  if (struct stat file{}; stat((Path(config.out) / RunFolder::kSettings).c_str(), &file) == 0)
    choices.clock = clock_at(file.st_mtime);
  return choices;
}

// Here and below, `kept` has what a resumed run chose, and `ranks` counts data-parallel ranks.
void complete_data_options(JobConfig& config, const ModelFiles& model,
                           const std::optional<Choices>& kept, int ranks, Communicator& world) {
  fit_data_to(model, config);
  DataOptions& data = config.data;
  data.clock = shared_clock(world);
  data.keeps_prompts = config.scoring.any();
  data.learns_from_bad = true;
  data.step_rows = config.step.batch.value_or(1) * config.step.accum.value_or(1) * ranks;
  if (config.step.batch) data.row_length = data.seq;
  if (!kept) return;
  if (!kept->clock.empty()) data.clock = kept->clock;
  if (!data.seq) data.seq = kept->seq;
  data.row_length = kept->row_length;
}

// The rows of a micro-batch, before they are fitted to the device's memory.
int64_t first_batch(const JobConfig& config, const Dataset& data,
                    const std::optional<Choices>& kept, int ranks) {
  const int64_t accum = config.step.accum.value_or(1);
  if (config.step.batch) return *config.step.batch;
  if (kept) return std::max<int64_t>(kept->step_rows / accum / ranks, 1);
  // In pretraining, --steps is a budget of tokens, whatever the size of the text.
  if (config.schedule.steps && data.kind() == DataKind::kStream) return kUsualBatch;
  return choose_batch(data, config.data.seq.has_value(), accum, ranks);
}

double default_lr(const TrainerSettings& settings, bool from_scratch) {
  const Objective::LearningRates& rates = settings.objective->default_rates;
  if (settings.lora.rank > 0) return rates.lora;
  return from_scratch ? rates.from_scratch : rates.fine_tuning;
}

int64_t warmup_steps(const ScheduleOptions& options, int64_t steps) {
  if (!options.warmup) return options.decay == Decay::kConstant ? 0 : steps * 3 / 100;
  const double given = *options.warmup;
  return static_cast<int64_t>(given < 1 ? std::ceil(given * static_cast<double>(steps)) : given);
}

// "rows of 512 tokens, --batch 2, --accum 2", or "" if the user gave them all.
std::string describe_choices(const RunPlan& plan, const JobConfig& config) {
  const StepOptions& given = config.step;
  const TrainerSettings& settings = plan.trainer;
  const Choices& choices = plan.choices;
  std::vector<std::string> parts;
  if (choices.seq != choices.row_length && !plan.rollouts) {
    const Dataset& data = *plan.data;
    const bool is_unpacked = data.kind() != DataKind::kStream && data.rows() == data.examples();
    parts.push_back(is_unpacked ? "rows of one example"
                                : fmt::format("rows of {} tokens", choices.row_length));
  }
  if (!given.batch) parts.push_back(fmt::format("--batch {}", settings.batch));
  if (!given.batch && !given.accum && !plan.rollouts)
    parts.push_back(fmt::format("--accum {}", settings.accum));
  std::ranges::copy(memory_flags(settings, given), std::back_inserter(parts));
  if (!config.schedule.steps && !config.schedule.epochs)
    parts.push_back(fmt::format("--epochs {}", choices.epochs));
  return fmt::format("{}", fmt::join(parts, ", "));
}

// The engine takes turns with the trainer in the arena, which has room for the larger of the two.
void plan_task(RunPlan& plan, JobConfig config, const ModelFiles& model, const Worker& worker,
               std::optional<PromptSet> prompts) {
  if (!prompts) {
    refuse(
        "--metric and --reward-command score replies to prompts, and pretraining has none. Leave "
        "them out, or train on examples.");
  }
  require_whole_model(worker.groups().place.layout);
  require_agreement(worker.world(), {{"--eval-data", hex(prompts->fingerprint())}});
  config.model.seed = config.data.seed;  // Each validation draws the same random numbers.
  if (plan.trainer.objective->has_temperature) config.generation.temperature.reset();
  MemoryPlan& memory = plan.memory;
  plan.task = std::make_unique<Task>(config, model, worker, *plan.scorer, std::move(*prompts),
                                     worker.device().memory - (memory.total() - memory.arena));
  const BatchGenerator& generator = plan.task->generator();
  const EnginePlan& engine = generator.plan();
  note(
      "each validation scores {} prompts, up to {} at once. Their cache takes {}, in the same "
      "memory as training's {} of activations",
      generator.prompts().size() - generator.prompts().skipped(), engine.settings.sequences,
      format_bytes(engine.arena_bytes), format_bytes(memory.arena));
  memory.arena = std::max(memory.arena, engine.arena_bytes);
}

}  // namespace

RunPlan plan_run(JobConfig& config, ModelFiles& model, TrainerSettings settings, Worker& worker,
                 const RunState& state) {
  Communicator& world = worker.world();
  const int ranks = worker.has_groups() ? worker.groups().place.layout.dp : world.size();
  if (const std::optional<int64_t> rows = config.layout.global_batch) {
    config.step.batch = ceil_div(*rows, ranks);
    config.step.accum.reset();
  }
  std::optional<Choices> kept = state.choices;
  if (state.step > 0 && !kept) kept = choices_of_version_1(config, model.config, ranks);

  std::optional<ModelFiles> teacher = open_teacher(config, model, Need::kWeights);
  if (samples_completions(config)) require_whole_model(worker.groups().place.layout);
  complete_data_options(config, model, kept, ranks, world);
  auto [data, validation_data, prompts] = open_datasets(config);
  require_agreement(world,
                    {{"--data, --eval-split or --seq", hex(data->fingerprint())},
                     {"--eval-data", validation_data ? hex(validation_data->fingerprint()) : ""}});
  ChatForm chat = data->chat_form();
  model.chat_template = std::move(chat.new_template);
  model.turn_ends = std::move(chat.turn_ends);
  Choices choices{
      .seq = config.data.seq, .row_length = data->row_length(), .clock = config.data.clock};
  if (!config.model.from_scratch) {
    choices.new_tokens = kept ? kept->new_tokens : find_new_tokens(model, *data);
    adopt_new_tokens(choices.new_tokens, model);
  }

  settings.lora = model.lora;
  settings.objective = &objective_of(config, data->kind());
  require_options_for(*settings.objective, config);
  settings.row_tokens =
      std::max(data->row_tokens(), validation_data ? validation_data->row_tokens() : 0);
  std::optional<StepRollouts> rollouts;
  if (samples_completions(config)) {
    if (kept && !config.rollouts.prompts) config.rollouts.prompts = kept->step_rows;
    rollouts.emplace(config);
    rollouts->prompts = std::min(rollouts->prompts, data->rows());
    size_step(settings, config.step, *rollouts, ranks);
  } else {
    settings.accum = config.step.accum.value_or(1);
    settings.batch = first_batch(config, *data, kept, ranks);
  }
  if (kept) {
    choices.epochs = kept->epochs;
  } else if (rollouts) {
    choices.epochs = choose_epochs(*data, rollouts->prompts);
  } else if (!config.step.batch && !config.step.accum) {
    choices.epochs = choose_epochs(*data, settings.batch * ranks);
  }

  // Tiles change the order of sums, so a resumed run keeps them.
  if (kept && kept->mlp_tile > 0 && !config.step.mlp_tile)
    config.step.mlp_tile = settings.mlp_tile = kept->mlp_tile;
  if (worker.has_groups()) {
    fit_to_memory(settings, config.step, worker.groups(), worker.device(),
                  kept ? std::optional(kept->batch) : std::nullopt);
  }
  const std::optional<double> predicted_step_s =
      rollouts ? std::nullopt : consult_planner(config.layout, worker, settings);
  check_teacher_layout(settings, worker.groups().place.layout);
  choices.batch = settings.batch;
  choices.mlp_tile = settings.mlp_tile;
  choices.step_rows = rollouts ? rollouts->prompts
                               : settings.batch * settings.accum * worker.groups().place.layout.dp;
  const MemoryPlan memory = require_memory(settings, worker.groups().place, worker.device());
  RunPlan plan{std::move(data), std::move(validation_data), std::move(settings), std::move(choices),
               memory,          predicted_step_s,           std::move(teacher)};
  if (rollouts) {
    plan.rollouts = {*rollouts,
                     plan_rollouts(config.engine, plan.trainer, rollouts->first_of(1, ranks),
                                   worker.device(), plan.memory)
                         .settings};
  }
  if (config.scoring.any()) plan.scorer = std::make_unique<Scorer>(config.scoring);
  if (plan.scorer && (prompts || !rollouts))
    plan_task(plan, config, model, worker, std::move(prompts));
  return plan;
}

void plan_schedule(RunPlan& plan, const JobConfig& config, const RunState& state,
                   int64_t rows_per_step) {
  const ScheduleOptions& o = config.schedule;
  plan.end = o.steps ? state.position + (*o.steps - state.step) * rows_per_step : INT64_MAX;
  if (o.epochs || !o.steps) {
    const double rows =
        o.epochs.value_or(plan.choices.epochs) * static_cast<double>(plan.data->rows());
    plan.end = std::min(plan.end, static_cast<int64_t>(std::ceil(rows)));
  }
  const int64_t steps =
      state.step + ceil_div(std::max<int64_t>(plan.end - state.position, 0), rows_per_step);
  const double peak = o.lr.value_or(default_lr(plan.trainer, config.model.from_scratch));
  if (o.decay != Decay::kConstant && o.min_lr > peak)
    refuse("--min-lr {} is above the peak rate of {}. Lower it, or raise --lr.", o.min_lr, peak);
  plan.rate = {o.decay, peak, o.min_lr, warmup_steps(o, steps), steps};
}

void announce(const RunPlan& plan, const JobConfig& config, const Worker& worker,
              const RunState& state, int64_t rows_per_step) {
  const TrainerSettings& t = plan.trainer;
  const auto count = [&](bool of_adapter) {
    return format_count(static_cast<double>(count_parameters(t, of_adapter)));
  };
  note("{} with {} parameters{}, in {} on {} ({}){}, in {}{}", t.model.family, count(false),
       t.lora.rank > 0 ? fmt::format(" and {} of LoRA", count(true)) : "", name_of(t.dtype),
       worker.device().name, worker.device().description,
       worker.world().size() > 1 ? ", " + worker.groups().place.layout.text() : "",
       format_bytes(plan.memory.total()),
       plan.memory.host > 0 ? fmt::format(" and {} on the host", format_bytes(plan.memory.host))
                            : "");
  if (t.lora.rank == 0 && t.model.sparse_layers() > 0 && t.model.routing().balance == 0)
    note(
        "warning: this model has no balance loss, so nothing keeps its experts evenly used. Watch "
        "expert_load in the metrics.");
  if (config.lora.rank > 0 && t.lora.targets.empty() && t.model.sparse_layers() > 0)
    note("the routed experts have no adapters. --lora-targets all,experts gives them some.");
  if (const std::string chosen = describe_choices(plan, config); !chosen.empty())
    note("chosen for this job: {}", chosen);
  const std::string rows =
      plan.rollouts ? fmt::format("prompts, each with {} completions of up to {} tokens",
                                  plan.rollouts->step.generations, config.generation.max_tokens)
                    : fmt::format("rows of up to {} tokens", plan.data->row_tokens());
  note("{} {}, {} a step, for {} steps{}", plan.data->rows(), rows, rows_per_step, plan.rate.steps,
       state.step > 0 ? fmt::format("; resuming after step {}", state.step) : "");
}

int64_t count_parameters(const TrainerSettings& settings, bool of_adapter) {
  int64_t total = 0;
  for (const Weight& weight :
       list_weights(settings.model, of_adapter ? settings.lora : Lora(), of_adapter))
    total += weight.rows * weight.cols;
  return total;
}

}  // namespace weft
