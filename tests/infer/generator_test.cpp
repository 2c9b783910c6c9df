// The Python tests hold one prompt's generation to Transformers. These hold several slots, and a
// cache that is used again, to that.

#include "infer/generator.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <set>

#include "backends/devices.h"
#include "backends/trace/wrapper.h"
#include "train/start_weights.h"

namespace weft {
namespace {

constexpr int64_t kVocab = 50;
constexpr int64_t kCapacity = 48;

// Large weights make each token depend on its whole context.
constexpr char kCommonConfig[] = R"({"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "max_position_embeddings": 64, "initializer_range": 0.5})";

struct TinyFamily {
  const char* model_type;
  const char* more_config = "{}";
};

constexpr TinyFamily kTinyFamilies[] = {
    {"gpt2"},
    {"llama"},
    {"mistral", R"({"sliding_window": 5})"},
    {"lfm2", R"({"full_attn_idxs": [1], "block_multiple_of": 8})"},
    {"qwen3_5_text", R"({"full_attention_interval": 2, "head_dim": 16, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6})"},
    {"gemma4_text", R"({"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8,
        "global_head_dim": 16, "hidden_size_per_layer_input": 4, "sliding_window": 5,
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

// Every one of a family gets the same random weights.
struct TinyGenerator {
  TinyGenerator(Backend& backend, const TinyFamily& family, int64_t slots)
      : model(make_model(backend, config_of(family), {}, DType::kF32, {slots, kCapacity})),
        generator(*model, {slots, kCapacity}) {
    set_start_weights(model->weights, {}, 0);
  }

  std::unique_ptr<Model> model;
  Generator generator;
};

class FlopCounter : public trace::Wrapper {
 public:
  FlopCounter() : Wrapper(open_device("cpu")) {}

  double take() { return std::exchange(flops_, 0); }

 private:
  void observe(const ops::Op& op, const ops::Signature& signature) override {
    flops_ += signature.flops;
    inner().execute(op);
  }

  double flops_ = 0;
};

Tokens random_tokens(int64_t count, uint64_t seed) {
  Tokens tokens(count);
  for (int64_t i = 0; i < count; ++i) {
    tokens[i] = static_cast<int32_t>(RandomKey().with(seed).bits(i) % kVocab);
  }
  return tokens;
}

Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Slot i gets prompts[i], and stops after counts[i] new tokens.
std::vector<Tokens> replies_to(Generator& generator, const std::vector<Tokens>& prompts,
                               const std::vector<int64_t>& counts,
                               const ops::Sampling& sampling = {}) {
  std::vector<Tokens> replies(prompts.size());
  generator.generate(prompts, sampling, [&](int64_t slot, int32_t token) {
    replies[slot].push_back(token);
    return std::ssize(replies[slot]) < counts[slot];
  });
  return replies;
}

class Generation : public testing::TestWithParam<TinyFamily> {
 protected:
  // Each prompt's reply from a new generator with one slot.
  std::vector<Tokens> alone(const std::vector<Tokens>& prompts, const std::vector<int64_t>& counts,
                            const ops::Sampling& sampling = {}) {
    std::vector<Tokens> replies;
    replies.reserve(prompts.size());
    for (size_t i = 0; i < prompts.size(); ++i) {
      TinyGenerator tiny(backend_, GetParam(), 1);
      replies.push_back(replies_to(tiny.generator, {prompts[i]}, {counts[i]}, sampling)[0]);
    }
    return replies;
  }

  FlopCounter backend_;
};

TEST_P(Generation, EachSlotGivesWhatItsPromptGivesAlone) {
  // They end alike, so only the cache can tell them apart.
  const std::vector<Tokens> prompts = {
      joined(random_tokens(11, 1), {7}), {7}, joined(random_tokens(25, 2), {7})};
  const std::vector<int64_t> counts = {12, 4, 9};
  for (const float penalty : {1.0F, 1.5F}) {
    const ops::Sampling sampling{.repetition_penalty = penalty};
    TinyGenerator tiny(backend_, GetParam(), 3);
    const std::vector<Tokens> replies = replies_to(tiny.generator, prompts, counts, sampling);
    EXPECT_EQ(replies, alone(prompts, counts, sampling)) << penalty;
    std::set<Tokens> openings;
    for (const Tokens& reply : replies) openings.emplace(reply.begin(), reply.begin() + 4);
    EXPECT_EQ(openings.size(), 3) << "the model ignores its context";
  }
}

TEST_P(Generation, AFullSlotStopsAndTheOthersGoOn) {
  const std::vector<Tokens> prompts = {random_tokens(kCapacity - 2, 1), random_tokens(3, 2)};
  TinyGenerator tiny(backend_, GetParam(), 2);
  const std::vector<Tokens> replies = replies_to(tiny.generator, prompts, {10, 10});
  EXPECT_EQ(replies[0].size(), 3);  // The last token is given, and needs no place in the cache.
  EXPECT_EQ(replies, alone(prompts, {3, 10}));
}

TEST_P(Generation, AReusedCacheGivesWhatANewOneGives) {
  const std::vector<Tokens> first = {random_tokens(14, 1), random_tokens(14, 2),
                                     random_tokens(14, 3), random_tokens(14, 4)};
  TinyGenerator tiny(backend_, GetParam(), 4);
  const std::vector<Tokens> replies = replies_to(tiny.generator, first, {3, 8, 5, 6});

  // A chat's next turn, an edit in the middle, the same prompt again, and nothing in common.
  const std::vector<Tokens> second = {
      joined(joined(first[0], replies[0]), random_tokens(4, 5)),
      joined({first[1].begin(), first[1].begin() + 9}, random_tokens(3, 6)), first[2],
      random_tokens(6, 7)};
  const std::vector<int64_t> counts(4, 8);
  EXPECT_EQ(replies_to(tiny.generator, second, counts), alone(second, counts));
}

TEST_P(Generation, TheNextTurnDoesNotComputeTheEarlierOnesAgain) {
  const Tokens opening = random_tokens(36, 1);
  TinyGenerator tiny(backend_, GetParam(), 1);
  backend_.take();
  const Tokens reply = replies_to(tiny.generator, {opening}, {1})[0];
  const double first_turn = backend_.take();
  replies_to(tiny.generator, {joined(joined(opening, reply), {1, 2})}, {1});
  EXPECT_LT(backend_.take(), first_turn / 2);  // It has 3 new tokens, and the first had 36.
}

TEST_P(Generation, ItSeesWhatATrainerDoesToTheModelThatTheyShare) {
  const Tokens text = random_tokens(9, 1), prompt = {text[0], text[1]},
               rest(text.begin() + 2, text.end());
  const TrainerSettings settings{.model = config_of(GetParam()), .row_tokens = 8};
  const auto model = make_model(backend_, Groups::alone(), settings, 16 << 20);
  set_start_weights(model->weights, {}, 0);
  Trainer trainer(*model, settings);
  Generator generator(*model, {1, kCapacity});
  EXPECT_NE(replies_to(generator, {prompt}, {7})[0], rest);

  const MicroBatch micro{{{text.begin(), text.end() - 1}, {text.begin() + 1, text.end()}, {0, 8}}};
  for (int64_t step = 1; step <= 40; ++step) trainer.step({&micro, 1}, step, 0.02);
  generator.forget();
  EXPECT_EQ(replies_to(generator, {prompt}, {7})[0], rest);
}

INSTANTIATE_TEST_SUITE_P(, Generation, testing::ValuesIn(kTinyFamilies),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace weft
