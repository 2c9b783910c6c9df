#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "scoring/scorer.h"

namespace weft {
namespace {

struct Verdict {
  std::string_view reply;
  Metric::Expected expected;
  std::optional<double> score;
};

void expect_verdicts(std::string_view metric, std::initializer_list<Verdict> verdicts) {
  for (const auto& [reply, expected, score] : verdicts)
    EXPECT_EQ(find_metric(metric)->score(reply, expected), score) << reply;
}

TEST(Metrics, Exact) {
  expect_verdicts("exact", {{" Paris\n", "Paris", 1},
                            {"paris", "Paris", 0},
                            {"Paris.", "Paris", 0},
                            {"<think>Rome?</think>\n\nParis", "<think>Hm.</think>Paris", 1},
                            {"Rome?</think>Paris", "Paris", 1},
                            {"<think>Paris", "Paris", 0},
                            {"", "<think>Only this.</think>", {}},
                            {"Paris", {}, {}}});
}

TEST(Metrics, Number) {
  expect_verdicts("number",
                  {{"So 1234 eggs.", "3 * 4 = <<3*4=12>>12\n#### 1,234", 1},
                   {"#### 18\n\nQuestion: 5 cats", "18", 1},
                   {"#### Step 1\n#### 2. Add\nIt is 7.", "7", 1},
                   {"It costs $1,234.50.", "1234.5", 1},
                   {"\\boxed{1{,}000} in 3 steps", "1e3", 1},
                   {"\\boxed{3}, no: \\boxed{x = -\\frac{3}{4}}", "-0.75", 1},
                   {"\\boxed{2\\sqrt{3}}", "3", 0},
                   {"\\boxed{x^2}", "2", 0},
                   {"\\boxed{2x}", "2", 0},
                   {"\\boxed{\\frac{x}{2}}", "2", 0},
                   {"\\boxed{2\\pi}", "2", 0},
                   {"\\boxed{-\\frac12}", "-0.5", 1},
                   {"\\boxed{25\\text{ m}^2}", "25", 1},
                   {"\\boxed{90^\\circ}", "90", 1},
                   {"\\boxed{\\textbf{7} apples}", "7", 1},
                   {"It is 25 cm^2.", "25", 1},
                   {"\\boxed{1", "1", 0},
                   {"<answer>5</answer> of 6", "5", 1},
                   {"-5", "5", 0},
                   {"It is −5.", "-$5", 1},
                   {"pages 5-7", "7", 1},
                   {"about .5", "1/2", 1},
                   {"so...5", "5", 1},
                   {"2.5e-3", "0.0025", 1},
                   {"1,2,3", "3", 1},
                   {"1,2345", "2345", 1},
                   {"42.0", "42", 1},
                   {"42.01", "42", 0},
                   {"142", "42", 0},
                   {"50%", "50", 1},
                   {"123456789012345678901234567891", "123456789012345678901234567890", 0},
                   {"1e99999", "0", 0},
                   {"<think>It is 42.</think>I don't know.", "42", 0},
                   {"<think>It is 42", "42", 0},
                   {"42", "No number.", {}}});
}

TEST(Metrics, Json) {
  expect_verdicts("json", {{R"({"b": [1.0, 2], "a": "é"})", R"({"a":"\u00e9","b":[1,2]})", 1},
                           {"Here:\n```json\n{\"a\": \"```\"}\n```\nDone.", R"({"a":"```"})", 1},
                           {"```{\"a\": 1}```", "```json\n{\"a\": 1}\n```", 1},
                           {"[2, 1]", "[1, 2]", 0},
                           {R"({"a": true})", R"({"a": 1})", 0},
                           {R"({"a": 1, "b": 2})", R"({"a": 1})", 0},
                           {R"(Here: {"a": 1})", R"({"a": 1})", 0},
                           {R"({"a": 1)", R"({"a": 1})", 0},
                           {"", "null", 0},
                           {"[1]", {}, 1},
                           {"1", {}, 0},
                           {"[1]", "Not JSON.", {}}});
}

TEST(Scorer, KnowsOfReasoningThatThePromptOpened) {
  Scorer scorer({.metrics = {"number"}});
  Json scores = Json::array();
  for (const char* completion : {"It is 4", "It is 5?</think>4"}) {
    scorer.score({.starts_in_reasoning = true, .expected = "4"}, {completion},
                 [&](const Scorer::Verdict& given) { scores.push_back(given.built_in["number"]); });
  }
  EXPECT_EQ(scores, Json({0, 1}));
}

// Far more than a pipe holds goes each way.
TEST(RewardCommand, NeverDeadlocks) {
  const std::string name(2000, 'x');
  RewardCommand command("cat", 60);
  int64_t answers = 0;
  for (int64_t i = 0; i < 200; ++i) {
    command.ask(to_json_line({{name, i}}), "",
                [&](const Json& answer) { EXPECT_EQ(answer[name], answers++); });
  }
  command.wait();
  EXPECT_EQ(answers, 200);
}

TEST(RewardCommand, SaysWhatWentWrong) {
  const std::pair<const char*, const char*> faults[] = {
      {"read x; echo 1; exit 3", "exited with status 3 before it answered for b"},
      {"kill -9 $$", "exited with status 137"},
      {"read x; echo 1; sleep 100", "no answer for b within 0.5 s"},
      {"read x; echo NaN", "answered \"NaN\" for a"},
      {"read x; echo '{\"a\": \"1\"}'", "should write a number"},
      {"read x; read y; printf '1\\n2\\n3\\n'", "more lines than it was given"},
      {"cat /dev/zero", "far too long"},
      {"read x; read y; echo 1; echo 2; exit 4", "status 4 at its end"}};
  for (const auto& [script, said] : faults) {
    try {
      RewardCommand command(script, 0.5);
      for (const char* where : {"a", "b"}) command.ask("{}", where, [](const Json&) {});
      command.finish();
      ADD_FAILURE() << script;
    } catch (const RewardError& error) {
      EXPECT_NE(std::string_view(error.what()).find(said), std::string_view::npos) << error.what();
    }
  }
}

}  // namespace
}  // namespace weft
