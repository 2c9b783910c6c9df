#include "session/job_checks.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/listing.h"
#include "scoring/scorer.h"
#include "session/job_options.h"
#include "session/layout_choice.h"

namespace weft {
namespace {

void require_complete(JobConfig config) {
  const Options options = job_options(config);
  for (const Option& row : options.rows()) {
    const Json value = row.value();
    if (row.is_required && (value.empty() || value == Json("")))
      refuse("{} is required.", row.name);
  }
}

// Nothing if the data is on the hub, since that isn't asked here.
std::optional<bool> has_validation_data(const JobConfig& config) {
  if (!config.validation.files.empty() || config.validation.split > 0) return true;
  if (local_places(config.data.files).size() < config.data.files.size()) return {};
  try {
    return !sources_of_split(config.data.files, Split::kValidation).empty();
  } catch (const InputError&) {
    return false;  // A cluster's data need not be on this machine.
  }
}

bool is_same_file(const Path& a, const Path& b) {
  std::error_code missing;
  return std::filesystem::equivalent(a, b, missing);
}

void require_apart(const std::string& out, const Path& source, std::string_view what) {
  if (!is_same_file(source, out)) return;
  refuse("--out {} is the {}'s own folder. Choose another, so that the two aren't mixed.", out,
         what);
}

// The trainer's probabilities are those of the whole model, so the samples must be too.
void check_rollout_options(const JobConfig& config) {
  Description given = generation_settings(config);
  for (const char* name : {"--temperature", "--max-tokens", "--stop", "--system", "--max-turns"})
    given.erase(name);
  if (given.contains("--n"))
    refuse("--n is for scoring. A prompt's completions are --generations.");
  if (!given.empty()) {
    refuse(
        "{} would make the completions differ from the policy that is trained, and bias its "
        "gradient. Leave it out; --temperature does apply to both.",
        given.begin()->first);
  }
  if (config.generation.max_tokens == 0) refuse("--max-tokens 0 leaves nothing to learn from.");
  if (config.layout.is_auto())
    refuse("a job that generates has the whole model on each rank. Leave out --layout auto.");
  if (config.rollouts.on_policy) return;
  if (config.scoring.rewards.empty() && config.scoring.command.empty())
    refuse("GRPO needs a reward. Add --reward, as in --reward number, or a --reward-command.");
  if (config.rollouts.generations == 1)
    refuse("GRPO compares a prompt's completions, so --generations must be at least 2.");
}

}  // namespace

void check_validation_options(const JobConfig& config, bool has_data) {
  if ((config.validation.keep_best || config.validation.patience > 0) && !has_data)
    refuse("--keep-best and --patience go by validation. Add --eval-data or --eval-split.");
  const bool samples = samples_completions(config);
  if (samples && !config.scoring.any() && has_data)
    refuse("validation on prompts needs something to score the replies by. Add a --metric.");
  if ((samples ? !config.scoring.metrics.empty() : config.scoring.any()) && !has_data)
    refuse(
        "--metric and --reward-command score the validation data. Add --eval-data or "
        "--eval-split.");
}

void check_training_options(const JobConfig& config) {
  require_complete(config);
  const ValidationOptions& validation = config.validation;
  if (!validation.files.empty() && validation.split > 0)
    refuse("give --eval-data or --eval-split, not both.");
  check_scoring_options(config.scoring);
  const bool samples = samples_completions(config);
  if (samples) check_rollout_options(config);
  if (const Objective* objective = wanted_objective(config))
    require_options_for(*objective, config);
  if (const std::optional<bool> has_data = has_validation_data(config))
    check_validation_options(config, *has_data);
  if (!config.scoring.any() && !samples) require_no_generation(config);
  const double warmup = config.schedule.warmup.value_or(0);
  if (warmup > 1 && warmup != std::floor(warmup))
    refuse("--warmup {}: give a whole number of steps, or a share below 1.", warmup);
  check_layout_choice(config.layout);
  require_stored_base(config.model.from_scratch, config.lora.rank);

  for (const std::string& source : {config.model.name, config.model.tokenizer, config.teacher})
    require_apart(config.out, source, "model");
  for (const std::vector<std::string>& sources : {config.data.files, validation.files}) {
    for (const Path source : local_places(sources)) {
      const bool is_pattern = source.filename().string().find_first_of("*?") != std::string::npos;
      require_apart(config.out, is_pattern ? "." / source.parent_path() : source, "data");
    }
  }
  const std::optional<std::string>& file = config.data.chat_template;
  if (file && is_same_file(*file, Path(config.out) / "chat_template.jinja"))
    refuse("--chat-template {} is a file that the run writes. Give a copy from elsewhere.", *file);
}

void check_training_model(const JobConfig& config, const ModelFiles& model) {
  require_stored_base(config.model.from_scratch, model.lora.rank);
  require_frozen_base(config.model, std::max(config.lora.rank, model.lora.rank));
  for (const Path& source : {model.path, model.adapter_folder, model.tokenizer_folder})
    require_apart(config.out, source, "model");
  if (model.checkpoint.empty()) return;
  const Path its_run = std::filesystem::canonical(model.checkpoint).parent_path().parent_path();
  require_apart(config.out, its_run, "checkpoint");
}

void require_frozen_base(const ModelOptions& options, int64_t adapter_rank) {
  if (options.quantize.value_or(Quantize::kNone) == Quantize::kNone || adapter_rank > 0) return;
  refuse("--quantize is for frozen weights, and this job trains them all. Add --lora RANK.");
}

void require_stored_base(bool from_scratch, int64_t adapter_rank) {
  if (!from_scratch || adapter_rank == 0) return;
  refuse(
      "an adapter needs a stored base model, and --from-scratch has none. Leave one of them out.");
}

}  // namespace weft
