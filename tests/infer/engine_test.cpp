// The Python tests hold a request's generation to Transformers and PEFT. These hold batches, shared
// prefixes and a full cache to that.

#include "infer/engine.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <set>

#include "backends/devices.h"
#include "backends/trace/wrapper.h"
#include "core/error.h"
#include "train/start_weights.h"

namespace weft {
namespace {

constexpr int64_t kVocab = 50;
constexpr int64_t kContext = 96;

// Large weights make each token depend on its whole context.
constexpr char kCommonConfig[] = R"({"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "max_position_embeddings": 96, "initializer_range": 0.5})";

struct TinyFamily {
  const char* model_type;
  const char* more_config = "{}";
};

constexpr TinyFamily kTinyFamilies[] = {
    {"gpt2"},
    {"llama"},
    {"mistral", R"({"sliding_window": 45})"},
    {"lfm2", R"({"full_attn_idxs": [1], "block_multiple_of": 8})"},
    {"qwen3_5_text", R"({"full_attention_interval": 2, "head_dim": 16, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6})"},
    {"gemma4_text", R"({"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8,
        "global_head_dim": 16, "hidden_size_per_layer_input": 4, "sliding_window": 5,
        "vocab_size_per_layer_input": 50,
        "tie_word_embeddings": false, "layer_types": ["sliding_attention", "full_attention",
        "sliding_attention", "full_attention"]})"},
    {"phi3", R"({"original_max_position_embeddings": 18, "rope_scaling": {"type": "longrope",
        "short_factor": [1, 1, 1, 1], "long_factor": [2, 3, 4, 5]}})"},
    {"qwen3_moe", R"({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16})"}};

void PrintTo(const TinyFamily& family, std::ostream* out) { *out << family.model_type; }

ModelConfig config_of(const TinyFamily& family) {
  Json config = parse_json(kCommonConfig, "config");
  config.update(parse_json(family.more_config, "config"));
  config["model_type"] = family.model_type;
  return read_config(Settings(config, "config"));
}

// Counts the arithmetic, and has the engine pad its batches as it does for a GPU's graphs.
class CountingBackend : public trace::Wrapper {
 public:
  CountingBackend() : Wrapper(open_device("cpu")), info_(inner().info()) { info_.replays = true; }

  const DeviceInfo& info() const override { return info_; }
  double take_flops() { return std::exchange(flops_, 0); }

 private:
  void observe(const ops::Op& op, const ops::Signature& signature) override {
    flops_ += signature.flops;
    inner().execute(op);
  }

  DeviceInfo info_;
  double flops_ = 0;
};

// Random weights, in a model with the arena that was planned for `settings`.
std::unique_ptr<Model> tiny_model(Backend& backend, const ModelConfig& config, const Lora& lora,
                                  const EngineSettings& settings) {
  const EnginePlan plan = plan_engine(backend.info(), config, lora, DType::kF32, {settings});
  auto model = std::make_unique<Model>(backend, Groups::alone(), config, lora,
                                       Model::Options{DType::kF32, false, plan.arena_bytes});
  RegionSource factors;  // Each B would be zero.
  for (const LoraTarget& target : model->decoder.lora_targets()) {
    const Weight b = lora.b_of(target);
    const Tensor values = Tensor::on_host(DType::kF32, b.rows, b.cols);
    for (int64_t i = 0; i < values.size(); ++i)
      values.data<float>()[i] = RandomKey().with(b.name).normal(i) / 4;
    factors.add(b.whole(), [=] { return Tensor(values); });
  }
  set_start_weights(model->weights, factors, 0);
  std::memset(model->arena.take(plan.arena_bytes).get(), 0xff, plan.arena_bytes);  // NaNs.
  return model;
}

Tokens random_tokens(int64_t count, uint64_t seed) {
  Tokens tokens(count);
  for (int64_t i = 0; i < count; ++i)
    tokens[i] = static_cast<int32_t>(RandomKey().with(seed).bits(i) % kVocab);
  return tokens;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

struct Result {
  Tokens ids;
  std::vector<float> logprobs;  // Each token's, and then its alternatives'.
  std::optional<Finish> finish;
  int64_t reused = 0;
};

Engine::Id submit(Engine& engine, Request request, Result& result) {
  request.on_token = [&result](const Token& token) {
    result.ids.push_back(token.id);
    result.logprobs.push_back(token.logprob);
    for (const ScoredToken& other : token.alternatives) result.logprobs.push_back(other.logprob);
    return true;
  };
  request.on_finish = [&result](Finish finish, int64_t reused) {
    EXPECT_FALSE(result.finish) << "it has ended twice";
    result.finish = finish;
    result.reused = reused;
  };
  return engine.submit(std::move(request));
}

std::vector<Result> run(Engine& engine, const std::vector<Request>& requests) {
  std::vector<Result> results(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) submit(engine, requests[i], results[i]);
  while (!engine.is_idle()) engine.step();
  return results;
}

// Many begin with part of one of three texts, and some with all of it.
Request random_request(uint64_t seed) {
  const RandomKey key = RandomKey{seed}.with("request");
  uint64_t drawn = 0;
  const auto below = [&](int64_t end) { return static_cast<int32_t>(key.bits(drawn++) % end); };
  const auto sometimes = [&](float value, float otherwise) {
    return below(3) == 0 ? value : otherwise;
  };
  Request request{.prompt = random_tokens(below(2) == 0 ? 40 : 1 + below(40), below(3))};
  if (below(2) == 0) request.prompt = joined(request.prompt, random_tokens(below(40), seed + 3));
  request.max_tokens = below(below(4) == 0 ? 80 : 16);
  request.end_tokens = {below(kVocab)};
  request.adapter = below(3) - 1;
  request.sampling = {sometimes(0, 1.5F),
                      below(2) * 7,
                      sometimes(0.8F, 1),
                      sometimes(0.05F, 0),
                      sometimes(1.3F, 1),
                      sometimes(0.5F, 0),
                      sometimes(0.2F, 0),
                      {{below(kVocab), 2.0F}},
                      key};
  if (below(2) == 0) request.scoring = {below(3), sometimes(0.7F, 1), below(4) == 0};
  return request;
}

constexpr EngineSettings kRoomy{kContext, 8, 8 * kContext, 64};

class Generation : public testing::TestWithParam<TinyFamily> {
 protected:
  void load(const EngineSettings& settings, const Lora& lora = {}) {
    model_ = tiny_model(backend_, config_of(GetParam()), lora, settings);
  }
  // From a new engine, in one chunk.
  Result alone(const Request& request) {
    Engine engine(*model_, {kContext, 1, kContext, kContext});
    return run(engine, {request})[0];
  }

  CountingBackend backend_;
  std::unique_ptr<Model> model_;
};

TEST_P(Generation, RequestsInACrowdedCacheGiveWhatTheyGiveAlone) {
  constexpr size_t kRequests = 200;
  const Lora stack{.rank = 16, .alpha = 16, .targets = {"all", "experts"}, .stacked = 2};
  load({kContext, 1, kContext, kContext}, stack);
  std::vector<Result> expected(kRequests), results(kRequests);
  for (size_t i = 0; i < kRequests; ++i) expected[i] = alone(random_request(i));

  const EngineSettings crowded{kContext, 8, kContext, 24};
  load(crowded, stack);
  Engine engine(*model_, crowded);
  std::vector<Engine::Id> ids;
  for (uint64_t step = 0; ids.size() < kRequests || !engine.is_idle(); ++step) {
    const uint64_t chance = RandomKey().bits(step);
    if (ids.size() < kRequests && chance % 4 != 0)
      ids.push_back(submit(engine, random_request(ids.size()), results[ids.size()]));
    if (chance % 31 == 1 && !ids.empty()) engine.cancel(ids[chance / 31 % ids.size()]);
    engine.step();
  }
  EXPECT_GT(engine.counts().preemptions, 0);
  EXPECT_GT(engine.counts().reused_tokens, 0);

  std::set<Tokens> different;
  for (size_t i = 0; i < kRequests; ++i) {
    SCOPED_TRACE(i);
    if (results[i].finish == Finish::kCancelled) {
      ASSERT_LT(results[i].ids.size(), expected[i].ids.size());
      expected[i].ids.resize(results[i].ids.size());
    } else {
      EXPECT_EQ(results[i].finish, expected[i].finish);
    }
    ASSERT_EQ(results[i].ids, expected[i].ids);
    for (size_t j = 0; j < results[i].logprobs.size(); ++j)
      ASSERT_NEAR(results[i].logprobs[j], expected[i].logprobs[j], 1e-3);
    different.insert(results[i].ids);
  }
  EXPECT_GT(different.size(), kRequests * 3 / 4) << "the model ignores its context";
}

TEST_P(Generation, EachAdapterOfAStackGivesAnotherReply) {
  load(kRoomy, {.rank = 16, .alpha = 16, .stacked = 2});
  std::set<Tokens> replies;
  for (const int32_t adapter : {-1, 0, 1})
    replies.insert(
        alone({.prompt = random_tokens(9, 1), .max_tokens = 12, .adapter = adapter}).ids);
  EXPECT_EQ(replies.size(), 3);
  load(kRoomy);
  EXPECT_TRUE(replies.contains(alone({random_tokens(9, 1), 12}).ids));
}

TEST_P(Generation, SamplesOfAPromptPayForItOnce) {
  load(kRoomy);
  std::vector<Request> samples(8, {random_tokens(70, 1), 3, {}, {.temperature = 3}});
  for (size_t i = 0; i < samples.size(); ++i) samples[i].sampling.key = Sampling::key_of(0, i);
  Engine engine(*model_, kRoomy);
  std::set<Tokens> replies;
  for (const Result& result : run(engine, samples)) replies.insert(result.ids);
  EXPECT_EQ(engine.counts().computed_tokens, 69 + 8 * 3);
  EXPECT_GT(replies.size(), 1);
}

TEST_P(Generation, TheNextTurnDoesNotComputeTheEarlierOnesAgain) {
  load(kRoomy);
  const Tokens opening = random_tokens(36, 1);
  Request next{.max_tokens = 4};
  Result result;
  {
    Engine engine(*model_, kRoomy);
    backend_.take_flops();
    next.prompt = joined(joined(opening, run(engine, {{opening, 2}})[0].ids), {1, 2});
    const double first_turn = backend_.take_flops();
    result = run(engine, {next})[0];
    EXPECT_LT(backend_.take_flops(), first_turn / 2);
  }
  EXPECT_EQ(result.reused, 37);
  EXPECT_EQ(result.ids, alone(next).ids);
}

// A state or a window has gone past the system prompt when the second request comes.
TEST_P(Generation, ASystemPromptIsReusedByTheThirdRequestAtTheLatest) {
  load(kRoomy);
  Engine engine(*model_, kRoomy);
  Result last;
  for (int32_t i = 0; i < 3; ++i)
    last = run(engine, {{joined(random_tokens(30, 1), Tokens(40, i)), 2}})[0];
  EXPECT_EQ(last.reused, 30);
}

TEST_P(Generation, AFullContextEndsAReplyAndTheOthersGoOn) {
  load(kRoomy);
  Engine engine(*model_, kRoomy);
  const std::vector<Result> results =
      run(engine, {{random_tokens(kContext - 2, 1), 10}, {random_tokens(3, 2), 10}});
  EXPECT_EQ(results[0].ids.size(), 3);  // The last token needs no place in the cache.
  EXPECT_EQ(results[0].finish, Finish::kLength);
  EXPECT_EQ(results[1].ids.size(), 10);
}

TEST_P(Generation, ItSeesWhatATrainerDoesToTheModelThatTheyShare) {
  const Tokens text = random_tokens(9, 1), rest(text.begin() + 2, text.end());
  const Request request{{text[0], text[1]}, 7};
  const TrainerSettings settings{.model = config_of(GetParam()), .row_tokens = 8};
  model_ = make_model(backend_, Groups::alone(), settings, 16 << 20);
  set_start_weights(model_->weights, {}, 0);
  Trainer trainer(*model_, settings);
  EXPECT_NE(alone(request).ids, rest);

  const MicroBatch micro{{{text.begin(), text.end() - 1}, {text.begin() + 1, text.end()}, {0, 8}}};
  for (int64_t step = 1; step <= 40; ++step) trainer.step({&micro, 1}, step, 0.02);
  EXPECT_EQ(alone(request).ids, rest);
}

INSTANTIATE_TEST_SUITE_P(, Generation, testing::ValuesIn(kTinyFamilies),
                         testing::PrintToStringParamName());

class Requests : public testing::Test {
 protected:
  CountingBackend backend_;
  std::unique_ptr<Model> model_ = tiny_model(backend_, config_of({"llama"}), {}, kRoomy);
  Engine engine_{*model_, kRoomy};
};

// With greedy decoding, the token is the best of the scores that OpenAI's formula gives.
TEST_F(Requests, PenaltiesCountTheReplyAndLeaveLogProbabilitiesAlone) {
  Request request{random_tokens(20, 1), 40};
  request.sampling = {.presence_penalty = 0.7F, .frequency_penalty = 0.4F};
  request.scoring = {.alternatives = Scoring::kMostAlternatives};
  std::map<int32_t, float> counts;
  int64_t changed = 0;
  request.on_token = [&](const Token& token) {
    const auto best = std::ranges::max_element(token.alternatives, {}, [&](const ScoredToken& t) {
      return t.logprob - (counts[t.id] > 0 ? 0.7F : 0) - 0.4F * counts[t.id];
    });
    EXPECT_EQ(token.id, best->id);
    EXPECT_EQ(token.logprob, best->logprob);
    changed += best != token.alternatives.begin() ? 1 : 0;
    ++counts[token.id];
    return true;
  };
  engine_.submit(request);
  while (!engine_.is_idle()) engine_.step();
  EXPECT_GT(changed, 0);
}

TEST_F(Requests, AScoredPromptHasTheLogProbabilitiesThatItsTokensWereDrawnWith) {
  const Request first{.prompt = {1}, .max_tokens = 60, .sampling = {2}, .scoring = Scoring()};
  const Result drawn = run(engine_, {first})[0];
  const Result scored =
      run(engine_, {{.prompt = joined({1}, drawn.ids), .scoring = Scoring{.of_prompt = true}}})[0];
  ASSERT_EQ(scored.ids, drawn.ids);
  for (size_t i = 0; i < drawn.ids.size(); ++i)
    EXPECT_NEAR(scored.logprobs[i], drawn.logprobs[i], 1e-3);
}

TEST_F(Requests, AConstraintThatAllowsNothingFailsItsOwnRequestAlone) {
  struct CountsDown : Constraint {
    bool allow(std::span<uint32_t> mask) override {
      if (next > 30) mask[next / 32] = 1U << next % 32;
      return true;
    }
    void accept(int32_t token) override { next = token - 1; }
    int32_t next = 33;
  };
  const Request free{random_tokens(5, 1), 6};
  Request bound = free;
  bound.constraint = std::make_shared<CountsDown>();
  const std::vector<Result> results = run(engine_, {free, bound});
  EXPECT_EQ(results[0].ids, run(engine_, {free})[0].ids);
  EXPECT_EQ(results[1].ids, (Tokens{33, 32, 31}));
  EXPECT_EQ(results[1].finish, Finish::kFailed);
}

TEST_F(Requests, BadOnesAreRefusedAndCancelledOnesFreeTheirPages) {
  for (const Tokens& prompt : {Tokens(), Tokens(kContext + 1), Tokens{kVocab}, Tokens{-1}})
    EXPECT_THROW(engine_.submit({prompt, 1}), InputError);
  Result result;
  const Engine::Id id = submit(engine_, {random_tokens(40, 1), 50}, result);
  engine_.step();
  EXPECT_GT(engine_.counts().cache_use, 0);
  engine_.cancel(id);
  EXPECT_EQ(result.finish, Finish::kCancelled);
  EXPECT_EQ(engine_.counts().cache_use, 0);
  EXPECT_TRUE(engine_.is_idle());
}

TEST(EnginePlan, AWishThatIsTooLargeShrinksToWhatFits) {
  const ModelConfig config = config_of({"llama"});
  const auto plan = [&](int64_t memory, int64_t least_context) {
    return plan_engine({.name = "cpu", .memory = memory}, config, {}, DType::kF32,
                       {{1 << 20, 64}, least_context});
  };
  const EnginePlan small = plan(64 << 20, 1024);
  EXPECT_LE(small.arena_bytes, 64 << 20);
  EXPECT_GT(small.arena_bytes, 48 << 20);
  EXPECT_EQ(small.settings.context, small.settings.cache_tokens);
  EXPECT_THROW(plan(64 << 20, 0), InputError);
}

TEST(EnginePlan, AWindowKeepsOnlyItsOwnTokens) {
  const auto bytes = [](const TinyFamily& family) {
    return plan_engine({.name = "cpu", .memory = int64_t{1} << 40}, config_of(family), {},
                       DType::kF32, {{1 << 14, 64}})
        .arena_bytes;
  };
  EXPECT_LT(bytes({"mistral", R"({"sliding_window": 64})"}), bytes({"llama"}) / 10);
}

}  // namespace
}  // namespace weft
