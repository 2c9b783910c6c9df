#include "session/batch_generator.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "data/prompts.h"
#include "infer/engine.h"
#include "session/job_options.h"
#include "session/model_setup.h"

namespace weft {
namespace {

struct BatchSizes {
  int64_t sequences;  // More would take memory, and be no faster.
  // In batches. A round's last batch drains, and a resumed run repeats up to one round.
  int64_t round;
};

BatchSizes batch_sizes_on(const DeviceInfo& device) {
  return device.uses_host_memory ? BatchSizes{32, 4} : BatchSizes{256, 32};
}

}  // namespace

void ReplyCounts::add(const Reply& reply) {
  ++replies;
  cut_off += reply.finish == Finish::kLength ? 1 : 0;
}

double ReplyCounts::cut_off_share() const {
  return static_cast<double>(cut_off) / static_cast<double>(std::max<int64_t>(replies, 1));
}

std::string ReplyCounts::warning(int64_t max_tokens) const {
  constexpr double kMany = 0.05;
  if (cut_off_share() < kMany) return "";
  return fmt::format(
      "warning: {} of {} replies were cut off, by --max-tokens {} or by the model's context. If "
      "they needed more room, raise --max-tokens.",
      cut_off, replies, max_tokens);
}

// A prompt of the current round.
struct BatchGenerator::Item {
  int64_t index;
  PromptRecord prompt;
  std::vector<Reply> replies;
  int64_t missing;  // The replies that are yet to come.
};

class BatchGenerator::Progress {
 public:
  // In requests. One rank's stand for those of all `ranks`.
  Progress(int64_t before, int64_t all, int ranks) : before_(before), all_(all), ranks_(ranks) {}

  void add(int64_t requests, int64_t tokens) {
    done_ += requests * ranks_;
    tokens_ += tokens * ranks_;
    const int64_t reached = std::min(before_ + done_, all_);
    std::string text = fmt::format("{}/{} replies  {} tokens/s", reached, all_,
                                   format_count(static_cast<double>(tokens_) / watch_.seconds()));
    if (done_ > 0 && reached < all_) {
      const double each = watch_.seconds() / static_cast<double>(done_);
      text += fmt::format("  {} left", format_duration(each * static_cast<double>(all_ - reached)));
    }
    line_.update(text);
  }

 private:
  int64_t before_, all_, ranks_;
  int64_t done_ = 0, tokens_ = 0;
  Stopwatch watch_;
  ProgressLine line_;
};

BatchGenerator::BatchGenerator(const JobConfig& config, const ModelFiles& files,
                               const Worker& worker, PromptSet prompts,
                               std::optional<int64_t> most_arena_bytes)
    : config_(config),
      files_(files),
      worker_(worker),
      prompts_(std::move(prompts)),
      prompter_(config, files),
      seed_(std::stoull(first_ranks_text(worker.world(), std::to_string(prompter_.seed())))),
      samples_(config.generation.samples.value_or(1)) {
  const BatchSizes usual = batch_sizes_on(worker.device());
  const int64_t ranks = worker.world().size();
  const int64_t sequences = std::min(config.engine.sequences.value_or(usual.sequences),
                                     ceil_div(prompts_.size(), ranks) * samples_);
  round_size_ = ceil_div(usual.round * sequences, samples_) * ranks;
  const int64_t context = prompts_.longest() + config.generation.max_tokens;
  const EngineSettings wanted{.context = std::min(context, files.config.positions()),
                              .sequences = sequences,
                              .cache_tokens = config.engine.cache_tokens.value_or(0)};
  plan_ = plan_engine(worker.device(), files.config, files.lora, worker.precision(),
                      {.settings = wanted, .most_arena_bytes = most_arena_bytes});
}

std::optional<uint64_t> BatchGenerator::seed() const {
  return prompter_.samples() ? std::optional(seed_) : std::nullopt;
}

Description BatchGenerator::settings() const {
  Description settings = generation_settings(config_);
  const Request plain = prompter_.request({});
  settings["--repetition-penalty"] = fmt::format("{}", plain.sampling.repetition_penalty);
  if (const std::shared_ptr<const Json>& schema = prompter_.rules().schema)
    settings["--json-schema"] = to_json_line(*schema);
  settings["--precision"] = name_of(worker_.precision());
  if (files_.quantize != Quantize::kNone) settings["--quantize"] = name_of(files_.quantize);
  if (prompter_.samples()) settings["--seed"] = std::to_string(seed_);
  settings["the model's end tokens"] = to_json_line(plain.end_tokens);
  settings["the data or its template"] = hex(prompts_.fingerprint());
  return settings;
}

std::unique_ptr<Model> BatchGenerator::load_model() const {
  auto model =
      std::make_unique<Model>(worker_.backend(), Groups::alone(), files_.config, files_.lora,
                              Model::Options{worker_.precision(), false, plan_.arena_bytes});
  load_weights(*model, stored_weights(config_.model, files_), config_.model);
  return model;
}

void BatchGenerator::run(Model& model, const Take& take, int64_t first) const {
  const int64_t begin = first / round_size_ * round_size_;
  Progress progress(begin * samples_, prompts_.size() * samples_, worker_.world().size());
  for (int64_t start = begin; start < prompts_.size(); start += round_size_) {
    std::vector<Item> round;
    for (int64_t i = start; i < std::min(start + round_size_, prompts_.size()); ++i) {
      PromptRecord prompt = prompts_[i];
      const int64_t count = prompt.fault.empty() ? samples_ : 0;
      round.push_back({i, std::move(prompt), std::vector<Reply>(count), count});
    }
    if (!run_round(model, round, first, take, progress)) return;
  }
}

// A reply's random numbers depend on its prompt's place in the data, and not on --n.
Request BatchGenerator::request_for(Item& item, int64_t sample) const {
  Prompt prompt{item.prompt.ids, item.prompt.is_turn};
  if (prompt.is_turn) {
    prompt.format = {&prompter_.chat_template().reasoning_tags(), item.prompt.starts_in_reasoning,
                     item.prompt.may_reason};
  }
  Request request = prompter_.request(prompt, 0, [this, &item, sample](Reply reply) {
    if (reply.finish == Finish::kFailed && !config_.data.skip_bad)
      fail("{}: {} --skip-bad goes on without that reply.", item.prompt.where, prompter_.failure());
    const std::string& overlap = item.prompt.overlap;
    if (reply.text.starts_with(overlap)) reply.text.erase(0, overlap.size());
    item.replies[sample] = std::move(reply);
    --item.missing;
  });
  request.sampling.key =
      Sampling::key_of(seed_, item.index * GenerationOptions::kMostSamples + sample);
  // The model that a run writes will stop at these too.
  std::ranges::copy(files_.turn_ends, std::back_inserter(request.end_tokens));
  return request;
}

bool BatchGenerator::run_round(Model& model, std::vector<Item>& round, int64_t first,
                               const Take& take, Progress& progress) const {
  Communicator& world = worker_.world();
  Engine engine(model, plan_.settings);
  for (Item& item : round) {
    if (item.index % world.size() != world.rank()) continue;
    if (item.replies.empty()) progress.add(samples_, 0);
    for (int64_t sample = 0; sample < std::ssize(item.replies); ++sample)
      engine.submit(request_for(item, sample));
  }

  bool goes_on = true;
  auto next = round.begin();
  const auto deliver = [&] {
    for (; worker_.leads() && goes_on && next != round.end() && next->missing == 0; ++next)
      goes_on = next->index < first || take(next->prompt, next->replies);
  };
  while (goes_on && !engine.is_idle()) {
    const Engine::Counts before = engine.counts();
    engine.step();
    const Engine::Counts after = engine.counts();
    progress.add(before.running + before.waiting - after.running - after.waiting,
                 after.sampled_tokens - before.sampled_tokens);
    deliver();
  }
  if (world.size() > 1) share_replies(round);
  deliver();
  return !any_rank(world, !goes_on);
}

void BatchGenerator::share_replies(std::vector<Item>& round) const {
  Json own = Json::array();
  for (size_t i = 0; i < round.size() && !worker_.leads(); ++i) {
    if (round[i].missing > 0) continue;
    for (const Reply& reply : round[i].replies)
      own.push_back({i, reply.text, reply.ids, reply.finish});
  }
  const std::vector<std::string> all = all_ranks_texts(worker_.world(), to_json_line(own));
  if (!worker_.leads()) return;
  for (const std::string& text : all) {
    for (const Json& reply : Json::parse(text)) {
      Item& item = round[reply[0].get<size_t>()];
      item.replies[samples_ - item.missing--] = {reply[1], reply[2], reply[3]};
    }
  }
}

PromptSet open_test_prompts(JobConfig& config, const ModelFiles& files, Communicator& world) {
  fit_data_to(files, config);
  config.data.split = Split::kTest;
  if (config.data.clock.empty()) config.data.clock = shared_clock(world);
  PromptSet prompts = open_prompts(config.data);
  require_agreement(world, {{"--data", hex(prompts.fingerprint())}});
  return prompts;
}

}  // namespace weft
