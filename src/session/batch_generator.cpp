#include "session/batch_generator.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "data/prompts.h"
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

struct BatchGenerator::Round {
  struct Item {
    PromptRecord prompt;
    std::span<Rollout> rollouts;
    bool is_wanted;
  };

  std::deque<Item> items;
  std::vector<Rollout> own, others;  // This rank's, and the other ranks'.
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
                               const Worker& worker, PromptSet prompts, Scorer* scorer,
                               std::optional<int64_t> most_arena_bytes)
    : config_(config),
      files_(files),
      worker_(worker),
      prompts_(std::move(prompts)),
      runner_(config, files, scorer),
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
  Communicator& world = worker_.world();
  const int64_t begin = first / round_size_ * round_size_;
  Progress progress(begin * samples_, prompts_.size() * samples_, world.size());
  for (int64_t start = begin; start < prompts_.size(); start += round_size_) {
    Round round;
    for (std::vector<Rollout>* list : {&round.own, &round.others})
      list->reserve(round_size_ * samples_);
    for (int64_t i = start; i < std::min(start + round_size_, prompts_.size()); ++i) {
      Round::Item& item = round.items.emplace_back(Round::Item{prompts_[i], {}, i >= first});
      const bool is_own = i % world.size() == world.rank();
      if (!item.prompt.fault.empty()) {
        progress.add(is_own ? samples_ : 0, 0);
        continue;
      }
      // A reply's random numbers depend on its prompt's place in the data, and not on --n.
      std::vector<Rollout>& list = is_own ? round.own : round.others;
      for (int64_t sample = 0; sample < samples_; ++sample) {
        list.push_back(
            {&item.prompt, Sampling::key_of(seed_, i * GenerationOptions::kMostSamples + sample)});
      }
      item.rollouts = std::span(list).last(samples_);
    }
    run_round(model, round, take, progress);
  }
}

void BatchGenerator::run_round(Model& model, Round& round, const Take& take,
                               Progress& progress) const {
  Communicator& world = worker_.world();
  auto next = round.items.begin();
  const auto deliver = [&] {
    for (; worker_.leads() && next != round.items.end() &&
           std::ranges::all_of(next->rollouts, &Rollout::is_done);
         ++next) {
      if (next->is_wanted) take(next->prompt, next->rollouts);
    }
  };
  int64_t done = 0;
  const auto on_progress = [&](int64_t tokens) {
    const int64_t before = std::exchange(done, std::ranges::count_if(round.own, &Rollout::is_done));
    progress.add(done - before, tokens);
    deliver();
  };
  share_reward_error(world, [&] { runner_.run(model, plan_.settings, round.own, on_progress); });
  if (world.size() > 1) share_replies(round);
  share_reward_error(world, [&] { on_progress(0); });
}

void BatchGenerator::share_replies(Round& round) const {
  Json own = Json::array();
  for (size_t i = 0; i < round.items.size() && !worker_.leads(); ++i) {
    for (const Rollout& r : round.items[i].rollouts) {
      if (r.is_done)
        own.push_back({i, r.reply.text, r.reply.ids, r.reply.finish, r.history, r.scores});
    }
  }
  const std::vector<std::string> all = all_ranks_texts(worker_.world(), to_json_line(own));
  if (!worker_.leads()) return;
  for (const std::string& text : all) {
    for (const Json& sent : Json::parse(text)) {
      const std::span<Rollout> rollouts = round.items[sent[0].get<size_t>()].rollouts;
      Rollout& rollout = *std::ranges::find(rollouts, false, &Rollout::is_done);
      rollout.reply = {sent[1], sent[2], sent[3]};
      rollout.history = sent[4];
      rollout.scores = sent[5];
      rollout.is_done = true;
    }
  }
}

PromptSet open_test_prompts(JobConfig& config, const ModelFiles& files, Communicator& world) {
  fit_data_to(files, config);
  config.data.split = Split::kTest;
  if (config.data.clock.empty()) config.data.clock = shared_clock(world);
  PromptSet prompts = open_prompts(config.data).prompts;
  require_agreement(world, {{"--data", hex(prompts.fingerprint())}});
  return prompts;
}

}  // namespace weft
