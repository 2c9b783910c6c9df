#include "session/model_setup.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "core/error.h"
#include "data/row_length.h"
#include "session/lora_setup.h"
#include "session/memory_options.h"
#include "session/step_size.h"
#include "session/teacher.h"
#include "train/agreement.h"
#include "train/start_weights.h"

namespace weft {

ModelFiles open_files(const ModelOptions& options, Need need) {
  ModelFiles files = ModelFiles::open(options.name, need, options.base);
  if (options.quantize) files.set_quantize(*options.quantize);
  return files;
}

ModelFiles open_model(const ModelOptions& options) {
  const Need need = options.from_scratch ? Need::kTokenizer : Need::kWeights;
  const std::string& tokenizer = options.tokenizer;
  ModelFiles files = open_files(options, need);
  if (options.from_scratch && files.lora.rank == 0) files.unwrap();
  if (!tokenizer.empty()) files.take_tokenizer(resolve_model(tokenizer, Need::kTokenizer));
  files.add_tokens(options.new_tokens);
  if (!tokenizer.empty() && options.from_scratch) files.adopt_tokenizers_tokens();
  return files;
}

TrainerSettings trainer_settings(const JobConfig& config, ModelFiles& files, DType precision) {
  add_adapter(config.lora, files);
  const ModelConfig& model = files.config;
  if (model.quantization.packing && is_fp8(precision) && files.lora.rank > 0)
    refuse("--precision fp8 doesn't work on quantized weights. Use --precision bf16.");
  const int64_t tokens = config.data.seq.value_or(std::min(kUsualRowLength, model.max_positions));
  if (model.learned_positions() && tokens > model.max_positions) {
    refuse("--seq {}: this model has positions for {} tokens. Ask for no more.", tokens,
           model.max_positions);
  }
  LossSettings loss = config.loss;
  if (const std::optional<ModelFiles> teacher = open_teacher(config, files, Need::kConfig))
    loss.teacher = {teacher->config, teacher->lora};
  loss.policy.max_tokens = config.generation.max_tokens;
  if (const Objective* objective = wanted_objective(config);
      objective && objective->has_temperature) {
    loss.temperature = static_cast<float>(config.generation.temperature.value_or(1));
    if (loss.temperature < 1e-3F)
      refuse("--objective {} needs a --temperature above 0.", objective->name);
  }
  TrainerSettings settings{.model = model,
                           .lora = files.lora,
                           .dtype = precision,
                           .batch = config.step.batch.value_or(kUsualBatch),
                           .row_tokens = tokens,
                           .accum = config.step.accum.value_or(1),
                           .generates = config.scoring.any() || samples_completions(config),
                           .loss = loss,
                           .balance = config.balance,
                           .optimizer = config.optimizer,
                           .seed = static_cast<uint64_t>(config.model.seed.value_or(0))};
  apply_memory_options(config.step, settings);
  return settings;
}

void fit_data_to(const ModelFiles& files, JobConfig& config) {
  DataOptions& data = config.data;
  data.kind = wanted_kind(config);
  data.reply_tokens = config.generation.max_tokens;
  data.seed = config.model.seed.value_or(0);
  data.shuffle = !config.no_shuffle;
  data.max_positions = files.config.positions();
  data.vocab_size = files.config.vocab;
  data.row_start = files.config.sequence_start;
  data.model_folder = files.tokenizer_folder;
  if (!files.config.end_tokens.empty()) data.end_token = files.config.end_tokens.front();
}

std::string clock_at(std::time_t time) { return fmt::format("{:%F %T}", fmt::localtime(time)); }

std::string shared_clock(Communicator& world) {
  return first_ranks_text(world, clock_at(std::time(nullptr)));
}

RegionSource stored_weights(const ModelOptions& options, const ModelFiles& files) {
  return options.from_scratch ? RegionSource() : files.read_weights();
}

void load_weights(Model& model, const RegionSource& stored, const ModelOptions& options) {
  set_start_weights(model.weights, stored, options.seed.value_or(0));
}

}  // namespace weft
