#include "session/session.h"

#include <algorithm>

#include "session/evaluation.h"
#include "session/job_options.h"
#include "session/text_generator.h"
#include "support/testing.h"

namespace weft {
namespace {

// Keeps what a job says.
struct Listener {
  std::vector<std::string> notes, progress;

  LogSink sink() {
    return {[this](std::string_view line) { notes.emplace_back(line); },
            [this](std::string_view line) { progress.emplace_back(line); }, 0};
  }
  int64_t notes_with(std::string_view part) const {
    return std::ranges::count_if(
        notes, [&](const std::string& line) { return line.find(part) != std::string::npos; });
  }
};

// A model of one small layer, and a text in which each letter gives away the next.
class TinyJob : public testing::Test {
 protected:
  TinyJob() {
    for (const char* name : {"model", "data"}) make_folder(folder_.path() / name);
    test::write_byte_tokenizer(folder_.path() / "model");
    folder_.write("model/config.json", R"({
      "model_type": "llama", "vocab_size": 257, "hidden_size": 16, "intermediate_size": 32,
      "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32,
      "tie_word_embeddings": true, "eos_token_id": 256})");
    std::string text;
    for (int i = 0; i < 60; ++i) text += "abcdefg";
    folder_.write("data/letters.txt", text);
  }

  JobConfig config(const std::string& out, int64_t steps) const {
    return {.model = {.name = folder_.path() / "model", .from_scratch = true},
            .out = folder_.path() / out,
            .device = {.name = "cpu", .precision = DType::kF32},
            .data = {.files = {folder_.path() / "data"}, .seq = 8},
            .step = {.batch = 2},
            .schedule = {.steps = steps, .lr = 0.03}};
  }

  static Outcome run_to_end(const JobConfig& job, Callbacks callbacks = {}) {
    Session session(job, std::move(callbacks));
    while (!session.done()) session.step();
    return session.finish();
  }

  std::string weights_in(const std::string& out) const {
    return std::string(MappedFile(folder_.path() / out / "model.safetensors").bytes());
  }
  bool has(const std::string& path) const { return exists(folder_.path() / path); }

  test::TempFolder folder_;
};

TEST_F(TinyJob, TheCallerTakesEachStep) {
  Session session(config("out", 3), {});
  EXPECT_EQ(session.total_steps(), 3);
  Json last;
  for (int64_t step = 1; step <= 3; ++step) {
    ASSERT_FALSE(session.done());
    last = session.step();
    EXPECT_EQ(last["step"], step);
    EXPECT_EQ(last["total_tokens"], step * 2 * 8);
    EXPECT_EQ(session.steps_done(), step);
  }
  EXPECT_TRUE(session.done());
  EXPECT_TRUE(test::refuses([&] { session.step(); }, {"done"}));
  EXPECT_TRUE(test::refuses([&] { session.evaluate(); }, {"no validation data"}));
  EXPECT_FALSE(has("out/model.safetensors"));

  const Outcome outcome = session.finish();
  EXPECT_FALSE(outcome.stopped);
  EXPECT_EQ(outcome.step, 3);
  EXPECT_EQ(outcome.metrics, last);
  EXPECT_TRUE(has("out/model.safetensors"));
  EXPECT_TRUE(test::refuses([&] { session.save(); }, {"can't follow finish()"}));
}

TEST_F(TinyJob, TheObjectiveDecidesWhatIsMadeOfTheData) {
  const Path pairs =
      folder_.write("pairs.jsonl", R"({"prompt": "a", "chosen": "bc", "rejected": "defg"})");
  JobConfig job = config("out", 1);
  job.data.files = {pairs};
  job.objective = &objective_for(DataKind::kExamples);
  EXPECT_EQ(run_to_end(job).metrics["supervised_tokens"], 3);  // The chosen reply, and its end.
}

TEST_F(TinyJob, MessagesGoToTheCallbacksAlone) {
  JobConfig job = config("out", 2);
  job.device.trace.dump = folder_.path() / "dump";  // It gives its note as the device is closed.
  job.device.trace.dump_names = {"no such tensor"};
  Listener listener;
  testing::internal::CaptureStderr();
  run_to_end(job, {listener.sink()});
  note("outside any job");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "outside any job\n");

  for (const char* part : {"for 2 steps", "wrote the model of step 2", "dumped 0 tensors"})
    EXPECT_EQ(listener.notes_with(part), 1) << part;
  ASSERT_EQ(listener.progress.size(), 3);
  EXPECT_TRUE(listener.progress[0].starts_with("step 1/2"));
  EXPECT_TRUE(listener.progress[1].starts_with("step 2/2"));
  EXPECT_EQ(listener.progress[2], "");
}

TEST_F(TinyJob, AStoppedRunResumesToTheSameBytes) {
  run_to_end(config("unbroken", 6));

  JobConfig job = config("out", 6);
  int asked = 0;
  const Outcome stop = run_to_end(job, {.should_stop = [&] { return ++asked == 2; }});
  EXPECT_TRUE(stop.stopped);
  EXPECT_EQ(stop.step, 2);
  EXPECT_FALSE(has("out/model.safetensors"));

  job.checkpoints.resume = true;
  {
    Session abandoned(job, {});
    EXPECT_EQ(abandoned.steps_done(), 2);
    abandoned.step();
    abandoned.save();
    abandoned.step();
  }
  Session last(job, {});
  EXPECT_EQ(last.steps_done(), 3);
  while (!last.done()) last.step();
  EXPECT_FALSE(last.finish().stopped);
  EXPECT_TRUE(weights_in("out") == weights_in("unbroken"));
}

TEST_F(TinyJob, AFailedStepLeadsToNoModel) {
  JobConfig job = config("out", 20);
  job.schedule.lr = 1e38;
  job.optimizer.weight_decay = 1e3;
  Session session(job, {});
  const auto train = [&] {
    while (!session.done()) session.step();
  };
  EXPECT_TRUE(test::refuses<Error>(train, {"not finite"}));
  EXPECT_TRUE(session.done());
  EXPECT_TRUE(test::refuses([&] { session.finish(); }, {"it failed"}));
  EXPECT_FALSE(has("out/model.safetensors"));
}

TEST_F(TinyJob, FieldsAreHeldToTheTablesRanges) {
  JobConfig job = config("out", 2);
  job.validation = {.split = 0.1, .every = 0};
  EXPECT_TRUE(test::refuses([&] { run_to_end(job); }, {"--eval-every: 0 is not a number from 1"}));
}

TEST_F(TinyJob, EvaluatingDoesNotChangeTheRun) {
  JobConfig job = config("out", 2);
  job.validation = {.split = 0.1, .patience = 1};
  Session session(job, {});
  const Json start = session.evaluate();
  const Json first = session.step();
  EXPECT_EQ(first["start_eval_loss"], start["eval_loss"]);
  ASSERT_LT(first["eval_loss"], start["eval_loss"]);
  EXPECT_EQ(session.evaluate()["eval_loss"], first["eval_loss"]);
  EXPECT_FALSE(session.done());  // That loss was no better, and would have used up the patience.
}

TEST_F(TinyJob, FinishingEarlyWritesTheCurrentStep) {
  JobConfig job = config("out", 100), shorter = config("shorter", 2);
  job.schedule.decay = shorter.schedule.decay = Decay::kConstant;
  Session session(job, {});
  session.step();
  session.step();
  EXPECT_EQ(session.finish().step, 2);
  run_to_end(shorter);
  EXPECT_TRUE(weights_in("out") == weights_in("shorter"));
}

TEST_F(TinyJob, TheResultContinuesItsText) {
  JobConfig job = config("out", 40);
  run_to_end(job);
  job.model = {.name = job.out};
  job.generation.max_tokens = 6;

  TextGenerator generator(job, {});
  std::string streamed;
  const auto reply = generator.complete("a", [&](std::string_view text) { streamed += text; });
  EXPECT_EQ(reply.text, "bcdefg");
  EXPECT_EQ(streamed, reply.text);
  EXPECT_EQ(reply.stop(), "length");
  EXPECT_EQ(generator.complete("cde").text, "fgabcd");  // This needs a larger KV cache.
  EXPECT_FALSE(generator.seed());

  // A model that knew the seven letters, and not their order, would have a loss of ln 7.
  EXPECT_LT(evaluate_model(job, {}).loss, std::log(7.0));
}

TEST_F(TinyJob, JobsInOneProcessKeepApart) {
  folder_.write("data/photo.png", "not text");  // Each job says once that it is left out.
  Listener first, second, third;
  run_to_end(config("first", 2), {first.sink()});
  Session a(config("second", 2), {second.sink()}), b(config("third", 2), {third.sink()});
  for (Session* session : {&a, &b, &a, &b}) session->step();
  a.finish();
  b.finish();

  for (const Listener* listener : {&first, &second, &third}) {
    EXPECT_EQ(listener->notes_with("photo.png"), 1);
    EXPECT_EQ(listener->notes_with("wrote the model"), 1);
  }
  EXPECT_TRUE(weights_in("first") == weights_in("second"));
  EXPECT_TRUE(weights_in("first") == weights_in("third"));
}

TEST(JobOptions, AreSetByKeyword) {
  JobConfig config;
  const Options options = job_options(config);
  const auto set = [&](const char* keyword, std::vector<std::string> values) {
    options.set({option_name(keyword), std::move(values), "here"});
  };
  set("weight_decay", {"0.25"});
  set("steps", {"1e3"});
  set("schedule", {"WSD"});
  set("lora_targets", {"q_proj,v_proj", "o_proj"});
  set("keep_best", {"yes"});
  EXPECT_EQ(config.optimizer.weight_decay, 0.25);
  EXPECT_EQ(config.schedule.steps, 1000);
  EXPECT_EQ(config.schedule.decay, Decay::kWsd);
  EXPECT_EQ(config.lora.targets, (std::vector<std::string>{"q_proj", "v_proj", "o_proj"}));
  EXPECT_TRUE(config.validation.keep_best);
  EXPECT_EQ(recorded_options(config, objective_named("sft"))["schedule"], "wsd");

  EXPECT_TRUE(test::refuses([&] { set("steps", {"0"}); }, {"here: --steps", "from 1 to"}));
  EXPECT_TRUE(test::refuses([&] { set("schedule", {"step"}); }, {"not one of constant, linear"}));
  EXPECT_TRUE(test::refuses([&] { set("lr", {"1", "2"}); }, {"takes one value"}));
  EXPECT_TRUE(test::refuses([&] { set("learning_rate", {"1"}); }, {"Did you mean --lr?"}));
  EXPECT_TRUE(test::refuses([&] { Session(config, {}); }, {"--model is required"}));
}

TEST(JobOptions, RanksMayDifferInPathsAndNotInArithmetic) {
  JobConfig config{.out = "elsewhere", .device = {.name = "cuda:1"}};
  EXPECT_EQ(shared_options(config), shared_options({}));
  config.optimizer.eps = 1e-9;
  EXPECT_NE(shared_options(config).at("--eps"), shared_options({}).at("--eps"));
}

}  // namespace
}  // namespace weft
