#include "session/run_plan.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <set>

#include "core/log.h"
#include "data/listing.h"
#include "data/open.h"
#include "data/row_length.h"
#include "pretrained/new_tokens.h"
#include "text/tokenizer.h"
#include "train/agreement.h"
#include "session/run_folder.h"

namespace weft {
namespace {

std::string clock_at(std::time_t time) { return fmt::format("{:%F %T}", fmt::localtime(time)); }

Datasets open_datasets(const RunOptions& options) {
  if (options.eval_split > 0) return open_split(options.data, options.eval_split);
  std::vector<std::string> files = options.eval_files;
  if (files.empty()) {
    for (const Path& file : files_of_split(options.data.files, Split::kValidation))
      files.push_back(file);
  }
  if (!files.empty()) return open_with_validation(options.data, files, Split::kValidation);
  return {open_dataset(options.data)};
}

void take_on(const NewTokens& new_tokens, ModelFiles& model) {
  model.blank_tokens = new_tokens.blank;
  const bool is_adapter = model.lora.rank > 0;
  const std::vector<int32_t>& tokens = is_adapter ? new_tokens.all : new_tokens.blank;
  if (tokens.empty()) return;
  const auto add_to = [&](std::vector<int32_t>& rows) {
    const std::set<int32_t> trained(rows.begin(), rows.end());
    std::ranges::copy_if(tokens, std::back_inserter(rows),
                         [&](int32_t id) { return !trained.contains(id); });
  };
  if (is_adapter) add_to(model.lora.embedding_tokens);
  if (is_adapter && !model.config.tied) add_to(model.lora.head_tokens);

  constexpr size_t kNamed = 8;
  const Tokenizer tokenizer = Tokenizer::load(model.tokenizer_folder);
  std::vector<std::string_view> names;
  for (size_t i = 0; i < std::min(tokens.size(), kNamed); ++i)
    names.push_back(tokenizer.token(tokens[i]));
  note("these tokens are new to the model, so their rows {}: {}{}",
       is_adapter ? "are trained with the adapter" : "start afresh", fmt::join(names, " "),
       tokens.size() > kNamed ? fmt::format(" and {} more", tokens.size() - kNamed) : "");
}

}  // namespace

Choices choices_of_version_1(const RunOptions& options, const ModelConfig& config, int ranks) {
  const int64_t seq = options.data.seq.value_or(std::min(kUsualRowLength, config.max_positions));
  const int64_t batch = options.wishes.batch.value_or(4);
  Choices choices{.seq = seq,
                  .row_length = seq,
                  .step_rows = batch * options.wishes.accum.value_or(1) * ranks,
                  .batch = batch};
  // run.json was written just after the data was read.
  if (struct stat file{}; stat((options.out / RunFolder::kSettings).c_str(), &file) == 0)
    choices.clock = clock_at(file.st_mtime);
  return choices;
}

std::string shared_clock(Communicator& world) {
  return first_ranks_text(world, clock_at(std::time(nullptr)));
}

Choices plan_run(ModelFiles& model, RunOptions& options, const std::optional<Choices>& kept,
                 int ranks) {
  const StepWishes& wishes = options.wishes;
  const int64_t accum = wishes.accum.value_or(1);
  DataOptions& data_options = options.data;
  data_options.step_rows = wishes.batch.value_or(1) * accum * ranks;
  if (wishes.batch) data_options.row_length = data_options.seq;
  if (kept) {
    if (!kept->clock.empty()) data_options.clock = kept->clock;
    if (!data_options.seq) data_options.seq = kept->seq;
    data_options.row_length = kept->row_length;
  }
  Datasets both = open_datasets(options);
  const Dataset& data = *(options.dataset = std::move(both.training));
  options.eval_dataset = std::move(both.validation);
  ChatForm chat = data.chat_form();
  model.chat_template = std::move(chat.new_template);
  model.turn_ends = std::move(chat.turn_ends);

  Choices choices{
      .seq = data_options.seq, .row_length = data.row_length(), .clock = data_options.clock};
  if (!options.from_scratch) {
    choices.new_tokens = kept ? kept->new_tokens : find_new_tokens(model, data);
    take_on(choices.new_tokens, model);
  }

  TrainerSettings& settings = options.trainer;
  settings.lora = model.lora;
  settings.objective = data.objective();
  settings.row_tokens =
      std::max(data.row_tokens(), options.eval_dataset ? options.eval_dataset->row_tokens() : 0);
  settings.accum = accum;
  if (wishes.batch) {
    settings.batch = *wishes.batch;
  } else if (kept) {
    settings.batch = std::max<int64_t>(kept->step_rows / accum / ranks, 1);
  } else if (options.steps && data.objective() == Objective::kPretrain) {
    settings.batch = kUsualBatch;  // Its steps are a budget of tokens, whatever the text's size.
  } else {
    settings.batch = choose_batch(data, data_options.seq.has_value(), accum, ranks);
  }
  if (kept) {
    choices.epochs = kept->epochs;
  } else if (!wishes.batch && !wishes.accum) {
    choices.epochs = choose_epochs(data, settings.batch * ranks);
  }
  return choices;
}

std::string describe_choices(const RunOptions& options, const Choices& choices) {
  const StepWishes& wishes = options.wishes;
  const TrainerSettings& settings = options.trainer;
  std::vector<std::string> parts;
  if (choices.seq != choices.row_length) {
    const Dataset& data = *options.dataset;
    const bool is_unpacked =
        data.objective() != Objective::kPretrain && data.rows() == data.examples();
    parts.push_back(is_unpacked ? "rows of one example"
                                : fmt::format("rows of {} tokens", choices.row_length));
  }
  if (!wishes.batch) parts.push_back(fmt::format("--batch {}", settings.batch));
  if (!wishes.batch && !wishes.accum) parts.push_back(fmt::format("--accum {}", settings.accum));
  if (!wishes.recompute)
    parts.push_back(fmt::format("--recompute {}", name_of(settings.recompute)));
  if (!options.steps && !options.epochs)
    parts.push_back(fmt::format("--epochs {}", choices.epochs));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace weft
