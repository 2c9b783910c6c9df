#include "grammar/constraints.h"

#include <algorithm>
#include <thread>

#include "support/chat_model.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

namespace weft {
namespace {

using test::ChatModel;
using test::refuses;
using Calls = ReplyRules::Calls;
using Strings = std::vector<std::string>;

// Tokens that cross the boundaries of JSON's parts and of characters, and some long ones.
const std::set<std::string> kWords = {"{\"",
                                      "\":",
                                      "\": \"",
                                      "\",",
                                      "\", \"",
                                      "\"}",
                                      "\"}]",
                                      "[]",
                                      "{}",
                                      "}}",
                                      "],",
                                      ", ",
                                      "\n  ",
                                      "true",
                                      "null",
                                      "ab",
                                      "abc",
                                      "abcd",
                                      "a\"",
                                      "ab\",",
                                      " the",
                                      "12",
                                      "100",
                                      ".5",
                                      "-1",
                                      "0,",
                                      "\\n",
                                      "\\\"",
                                      "\\u",
                                      "é",
                                      "éé",
                                      "€",
                                      "\xE2\x82",
                                      "\xA9\"",
                                      "a\xC3",
                                      "😀",
                                      "<think>",
                                      "</think>",
                                      "<tool_call>",
                                      "</",
                                      ">\n",
                                      std::string(20, 'a'),
                                      std::string(40, 'a')};

ReplyRules schema_rules(std::string_view schema) {
  return {.schema = std::make_shared<const Json>(Json::parse(schema))};
}

// A model's constraints, and ways to try them.
class Trial {
 public:
  explicit Trial(const std::string& source = "", int64_t memory = 256 * kMiB)
      : model(source, kWords), constraints_(model.tokenizer, memory) {}

  std::shared_ptr<Constraint> start() const { return constraints_.make(rules, format, {kEnd}); }

  Tokens allowed(Constraint& constraint) const {
    std::vector<uint32_t> mask(model.tokenizer.size() / 32 + 2);
    EXPECT_TRUE(constraint.allow(mask));
    Tokens ids;
    for (int32_t id = 0; id < 32 * std::ssize(mask); ++id) {
      if ((mask[id / 32] >> (id % 32) & 1) != 0) ids.push_back(id);
    }
    return ids;
  }

  bool accepts(Tokens ids) const {
    const std::shared_ptr<Constraint> constraint = start();
    ids.push_back(kEnd);
    return std::ranges::all_of(ids, [&](int32_t id) {
      if (!std::ranges::binary_search(allowed(*constraint), id)) return false;
      constraint->accept(id);
      return true;
    });
  }

  // The answer must be the same byte by byte, and in several random tokenizations.
  bool accepts(const std::string& text) const {
    const bool answer = accepts(model.tokenizer.encode(text));
    if (text.find("<|") != std::string::npos) return answer;
    for (uint64_t seed = 0; seed < 3; ++seed) {
      Tokens ids;
      for (size_t at = 0; at < text.size(); at += model.tokenizer.bytes(ids.back()).size()) {
        Tokens fitting = {static_cast<uint8_t>(text[at])};
        for (int32_t id = kEnd + 1; id < model.tokenizer.size(); ++id) {
          if (std::string_view(text).substr(at).starts_with(model.tokenizer.bytes(id)))
            fitting.push_back(id);
        }
        ids.push_back(seed == 0 ? fitting.back()
                                : fitting[RandomKey{seed}.bits(at) % fitting.size()]);
      }
      EXPECT_EQ(accepts(ids), answer) << text << " with seed " << seed;
    }
    return answer;
  }

  // A random reply. It leans to the tokens that close things, so that it ends.
  std::string walk(uint64_t seed) const {
    const std::shared_ptr<Constraint> constraint = start();
    std::string text;
    for (uint64_t step = 0; step < 20'000; ++step) {
      Tokens ids = allowed(*constraint);
      if (ids.empty()) break;
      Tokens closing;
      std::ranges::copy_if(ids, std::back_inserter(closing), [&](int32_t id) {
        return id > kEnd + std::ssize(kWords) || id == kEnd || id == '"' || id == ']' || id == '}';
      });
      if (!closing.empty() && RandomKey{seed}.uniform(2 * step) < 0.3) ids = closing;
      const int32_t id = ids[RandomKey{seed}.bits(2 * step + 1) % ids.size()];
      if (id == kEnd) {
        EXPECT_EQ(utf8::valid_size(text), text.size()) << text;
        return text;
      }
      constraint->accept(id);
      text += model.tokenizer.bytes(id);
    }
    ADD_FAILURE() << "it doesn't end: " << text.substr(0, 200);
    return "";
  }

  static constexpr int32_t kEnd = ChatModel::kEnd;
  const ChatModel model;
  ReplyRules rules;
  ReplyFormat format;

 private:
  Constraints constraints_;
};

struct Example {
  std::string schema;
  Strings valid, invalid;
};

const Example kExamples[] = {
    {R"({"type": "object"})",
     {"{}", R"( {"a": [1, -2.5e+10, {"": null}], "é": true})", "{\n  \"a\": [\n    1\n  ]\n}"},
     {"[]", "{", "{} ", R"({"a": 01})", R"({"a": 1,})", R"({"a":  1})", R"({"a": 1.})", "   {}"}},
    {R"({"type": "string"})",
     {R"("é€😀 \n\"\/\u00e9\ud83d\ude00 </think>")", '"' + std::string(70, 'a') + '"'},
     {"\"\n\"", R"("\x")", R"("\ud83d")", R"("\ude00")", R"("<|endoftext|>")"}},
    {R"({"type": "string", "minLength": 2, "maxLength": 3})",
     {R"("ab")", R"("éé€")", R"("\n\ud83d\ude00a")"},
     {R"("a")", R"("abcd")", R"("éééé")", R"("\u0041")"}},
    {R"({"type": "string", "maxLength": 41})",
     {'"' + std::string(41, 'a') + '"'},
     {'"' + std::string(42, 'a') + '"', '"' + std::string(60, 'a') + '"'}},
    {R"({"type": "string", "pattern": "^(ab|\"\\n)+c{2}$", "minLength": 5, "maxLength": 7})",
     {R"("ababcc")", R"("\"\nabcc")"},
     {R"("abcc")", R"("abababcc")", R"("ababc")"}},
    {R"({"type": "string", "pattern": "[^\\sa-z]\\d"})", {R"("abé1 c")"}, {R"("a1")", R"(" 1")"}},
    {R"({"type": "string", "pattern": "^(?!\\.)(?!.*\\.\\.)(?=.*b)[a-c.]+$"})",
     {R"("a.b")"},
     {R"(".b")", R"("b..a")", R"("a.c")"}},
    {R"({"type": "string", "format": "date-time"})",
     {R"("2024-02-29T23:59:00.25+01:00")", R"("2000-02-29T00:00:00Z")"},
     {R"("1900-02-29T00:00:00Z")", R"("2025-04-31T00:00:00Z")", R"("2025-01-01T24:00:00Z")"}},
    {R"({"format": "duration"})",
     {R"("P1Y2MT3H")", R"("PT5S")", R"("P2W")"},
     {R"("P")", R"("P1DT")"}},
    {R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})",
     {R"("https://example.org:8080/a%20b?c=d#e")"},
     {R"("example.org")", R"("https://a b")"}},
    {R"({"type": "integer", "minimum": -12, "exclusiveMaximum": 100})",
     {"-12", "0", "99", "9"},
     {"-13", "100", "-100", "1.5", "-0", "007"}},
    {R"({"type": "number", "exclusiveMinimum": 0, "maximum": 2.75})",
     {"0.001", "2.75", "2.750", "2.7", "1"},
     {"0", "0.0", "2.751", "2.8", "10", "-1", "1e3"}},
    {R"({"type": "integer", "multipleOf": 1000})", {"0", "-12000"}, {"100", "12500", "1001"}},
    {R"({"type": "number", "maximum": -0.5, "multipleOf": 0.25})",
     {"-0.5", "-12", "-1.750"},
     {"-0.25", "0", "-0.6", "-1.751", "1"}},
    {R"({"type": "array", "prefixItems": [{"type": "null"}, {"type": "boolean"}],
         "items": {"type": "integer"}, "minItems": 1, "maxItems": 4})",
     {"[null]", "[null,true]", "[null, false, 1, 2]"},
     {"[]", "[true]", "[null,1]", "[null,true,1,2,3]", "[null,true,null]"}},
    {R"({"type": "array", "items": {"const": 1}, "minItems": 3})",
     {"[1,1,1]", "[1,1,1,1]"},
     {"[1,1]"}},
    {R"({"type": ["string", "object", "null"], "enum": ["a", "abc", 1, null, {"k": [1]}], "maxLength": 2})",
     {R"("a")", "null", R"({"k": [1]})"},
     {R"("abc")", "1", "{}"}},
    {R"({"type": "object", "properties": {"a": {"type": "null"}, "b": {"type": "null"}, "c": false,
         "d": {"type": "null"}}, "required": ["b"]})",
     {R"({"b":null})", R"({"a":null,"b":null,"d":null})"},
     {"{}", R"({"a":null})", R"({"b":null,"c":null})", R"({"b":null,"e":null})",
      R"({"b":null,"b":null})"}},
    {R"({"type": "object", "properties": {"ab": {"type": "null"}}, "maxProperties": 3,
         "additionalProperties": {"type": "integer"}, "propertyNames": {"maxLength": 3}})",
     {"{}", R"({"ab":null,"a":1,"abc":2})", R"({"a":1})"},
     {R"({"ab":1})", R"({"a\u0062":1})", R"({"abcd":1})", R"({"ab":null,"a":1,"b":1,"c":1})"}},
    {R"({"$ref": "#/$defs/A%20Tree", "$defs": {"A Tree": {"type": "object", "required": ["kids"],
         "properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}}}}})",
     {R"({"kids": [{"kids": []}, {"kids": [{"kids": []}]}]})"},
     {R"({"kids": [{}]})"}},
    {R"({"allOf": [{"type": "number", "minimum": 3}, {"type": "integer"}],
         "anyOf": [{"maximum": 4}, {"minimum": 12}, {"not": {}}]})",
     {"3", "4", "12"},
     {"2", "5", "3.5"}},
    {R"({"oneOf": [{"type": "null"},
         {"type": "object", "properties": {"is": {"const": "cat"}, "lives": {"type": "integer"}}},
         {"type": "object", "properties": {"is": {"const": "dog"}}}]})",
     {"null", R"({"is": "cat", "lives": 1})", R"({"is": "dog"})"},
     {"{}", R"({"lives": 1})", R"({"is": "dog", "lives": 1})"}},
    // An option that no value fits must not be begun.
    {R"({"anyOf": [{"type": "null"}, {"type": "array", "minItems": 2, "items": false},
         {"type": "string", "pattern": "^a{5}$", "maxLength": 4}, {"$ref": "#/$defs/A"}],
         "$defs": {"A": {"type": "object", "properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"]}}})",
     {"null"},
     {"[]"}}};

TEST(Schemas, ValidDocumentsAreAcceptedInAnyTokensAndOthersAreNot) {
  Trial trial;
  for (const Example& example : kExamples) {
    trial.rules = schema_rules(example.schema);
    for (const std::string& text : example.valid) EXPECT_TRUE(trial.accepts(text)) << text;
    for (const std::string& text : example.invalid) EXPECT_FALSE(trial.accepts(text)) << text;
  }
}

// tests/python/test_structured_output.py holds such walks to an independent validator.
TEST(Schemas, RandomWalksMeetNoDeadEndAndGiveJson) {
  Trial trial;
  for (const Example& example : kExamples) {
    trial.rules = schema_rules(example.schema);
    for (uint64_t seed = 0; seed < 10; ++seed) {
      const std::string text = trial.walk(seed);
      EXPECT_TRUE(Json::accept(text)) << example.schema << ": " << text;
    }
  }
}

TEST(Schemas, BoundsAgreeWithArithmetic) {
  Trial trial;
  for (const auto& [low, high] : {std::pair(-1050, -95), {-5, 0}, {0, 1000}, {99, 1005}}) {
    trial.rules = schema_rules(
        fmt::format(R"({{"minimum": {}, "exclusiveMaximum": {}}})", low / 100.0, high / 100.0));
    for (const int near : {low, high, -low, -high, 10 * low, 10 * high, low / 10}) {
      for (int hundredths = near - 11; hundredths <= near + 11; ++hundredths) {
        const std::string text = fmt::format("{}", hundredths / 100.0);
        EXPECT_EQ(trial.accepts(trial.model.tokenizer.encode(text)),
                  low <= hundredths && hundredths < high)
            << text << " in " << *trial.rules.schema;
      }
    }
  }
}

TEST(Schemas, WhatIsNotEnforcedIsRefusedWithItsPlace) {
  const std::pair<std::string, std::string> cases[] = {
      {R"({"properties": {"a": {"uniqueItems": true}}})",
       "#/properties/a/uniqueItems: this keyword"},
      {R"({"items": {"anyOf": [{"not": {"type": "null"}}]}})", "#/items/anyOf/0/not"},
      {R"({"format": "isbn"})", "#/format: the format \"isbn\""},
      {R"({"pattern": "(a)\\1"})", "#/pattern: \\1 can't"},
      {R"({"pattern": "a(?=b)c"})", "#/pattern: a lookahead"},
      {R"({"$ref": "other.json#/a"})", "#/$ref: \"other.json#/a\" isn't in this schema"},
      {R"({"anyOf": [{"$ref": "#"}, {"type": "null"}]})", "leads back to itself"},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "#/oneOf: a value might fit two"},
      {R"({"minProperties": 2})", "#/minProperties"},
      {R"({"type": "text"})", "#/type: \"text\" isn't a type"},
      {R"({"maxLength": -1})", "#/maxLength"},
      {R"({"items": 3})", "#/items should be a schema"},
      {R"({"type": "integer", "minimum": 0.2, "maximum": 0.8})", "no value fits it"},
      {R"({"pattern": "a.{30}$"})", "#/pattern: it is too complex"},
      {R"({"pattern": "((a{999}){999}){999}"})", "too complex"}};
  Trial trial;
  for (const auto& [schema, message] : cases) {
    trial.rules = schema_rules(schema);
    EXPECT_TRUE(refuses([&] { trial.start(); }, {"the schema: ", message})) << schema;
  }
}

// These are OpenAI's limits.
TEST(Schemas, FiveThousandPropertiesAndAThousandValuesFit) {
  Json schema = {{"type", "object"}}, values;
  for (int i = 0; i < 1000; ++i) values.push_back(fmt::format("value_{}", i));
  auto& properties = (schema["properties"] = Json::object()).get_ref<Json::object_t&>();
  for (int i = 0; i < 4999; ++i)
    properties.emplace_back(fmt::format("a_rather_long_name_{}", i), Json{{"type", "string"}});
  properties.emplace_back("last", Json{{"enum", values}});
  Trial trial;
  trial.rules.schema = std::make_shared<const Json>(schema);
  EXPECT_TRUE(trial.accepts(trial.model.tokenizer.encode(R"({"last":"value_999"})")));
}

TEST(Schemas, AlternativesThatBeginAlikeDoNotMultiplyAsTheyNest) {
  Trial trial;
  trial.rules = schema_rules(R"({"anyOf": [{"type": "null"},
      {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": 1}], "minItems": 2},
      {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": 2}], "minItems": 2}]})");
  std::string text = std::string(200, '[') + "null";
  for (int i = 0; i < 200; ++i) text += i % 3 == 0 ? ",1]" : ",2]";
  EXPECT_TRUE(trial.accepts(text));
}

TEST(Schemas, ThreadsThatShareTooLittleMemoryGetTheSameReplies) {
  Trial roomy, cramped("", 64 * kKiB);
  roomy.rules = cramped.rules = schema_rules(R"({"type": "object", "minProperties": 1})");
  Strings replies(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(replies.size());
    for (size_t i = 0; i < replies.size(); ++i)
      threads.emplace_back([&, i] { replies[i] = cramped.walk(i); });
  }
  for (size_t i = 0; i < replies.size(); ++i) EXPECT_EQ(replies[i], roomy.walk(i));
}

TEST(Reasoning, TheSchemaHoldsAfterIt) {
  Trial trial("{{ messages[0].content }}{# <think></think> #}{{ start }}");
  trial.rules = schema_rules(R"({"const": 1})");
  trial.format = trial.model.format({}, {{"start", ""}});
  EXPECT_TRUE(trial.accepts("1"));
  EXPECT_TRUE(trial.accepts("<think>\nSo \"2\" <is> wrong.\n</think>\n\n1"));
  EXPECT_FALSE(trial.accepts("<think>a</think>2</think>1"));
  EXPECT_FALSE(trial.accepts("<think>1"));
  trial.format = trial.model.format({}, {{"start", "<think>\n"}});
  EXPECT_TRUE(trial.accepts("Hm.</think>1"));
  EXPECT_FALSE(trial.accepts("1"));
  trial.format = trial.model.format({}, {{"start", "<think>\n\n</think>\n\n"}});
  EXPECT_FALSE(trial.accepts("<think></think>1"));
}

TEST(Reasoning, InHarmonyTheSchemaHoldsInTheFinalChannel) {
  Trial trial(
      "{# <|channel|>analysis<|message|> #}{{ messages[0].content }}<|end|><|start|>assistant");
  trial.rules = schema_rules(R"({"const": 1})");
  trial.format = trial.model.format({});
  const std::string thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
  EXPECT_TRUE(trial.accepts(thought + "<|channel|>final<|message|>1"));
  EXPECT_TRUE(trial.accepts("<|channel|>final<|message|>1"));
  EXPECT_FALSE(trial.accepts(thought + "1"));
}

const Json kLoomTools = Json::parse(R"([
  {"type": "function", "function": {"name": "rest", "description": "Rests",
    "parameters": {"type": "object", "properties": {}}}},
  {"type": "function", "function": {"name": "weave", "description": "Weaves", "strict": true,
    "parameters": {"type": "object", "required": ["rows", "yarn"], "properties": {
      "fast": {"type": "boolean", "description": "Whether"},
      "rows": {"type": "array", "items": {"type": "integer"}, "maxItems": 2, "description": "Which"},
      "yarn": {"type": "string", "maxLength": 4, "description": "What"}}}}}])");

class RequiredCalls : public testing::TestWithParam<const char*> {};

TEST_P(RequiredCalls, AreWrittenAsTheTemplateWritesThemAndParse) {
  const std::string source = test::published_template(GetParam());
  if (source.empty() && GetParam() != std::string("default")) GTEST_SKIP() << "TRL isn't installed";
  Trial trial(source);
  trial.format = trial.model.format(kLoomTools);
  trial.rules = {.calls = Calls::kRequired, .tool = "weave"};
  const auto turn = [&](const char* name, const char* arguments) {
    const Json function = {{"name", name}, {"arguments", Json::parse(arguments)}};
    const Json call = {{"id", "call00001"}, {"type", "function"}, {"function", function}};
    return trial.model.reply({{"role", "assistant"}, {"content", ""}, {"tool_calls", {call}}},
                             kLoomTools);
  };
  // LFM2's templates write no calls, or write strings in single quotes, which the grammar doesn't.
  if (!std::string_view(GetParam()).starts_with("lfm2")) {
    const Tokens right = turn("weave", R"({"fast": true, "rows": [1, 2], "yarn": "a\"\nb"})");
    EXPECT_TRUE(trial.accepts(right)) << trial.model.tokenizer.decode(right);
  }
  EXPECT_FALSE(trial.accepts(turn("weave", R"({"rows": [1, 2], "yarn": "woolly"})")));
  EXPECT_FALSE(trial.accepts(turn("rest", "{}")));

  trial.format.starts_in_reasoning = trial.format.may_reason = false;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const std::string text = trial.walk(seed);
    ReplyParser parser(trial.format);
    ReplyParts parts = parser.push(text);
    parts += parser.finish();
    EXPECT_TRUE(parts.content.empty() && !parts.tool_calls.empty()) << text;
    for (const ToolCall& call : parts.tool_calls) {
      Json arguments = Json::parse(call.arguments);
      EXPECT_TRUE(call.name == "weave" && arguments["rows"].is_array() &&
                  arguments["yarn"].is_string())
          << text;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RequiredCalls,
                         testing::Values("default", "smollm2", "qwen3", "qwen3_coder", "llama3_1",
                                         "mistral_medium_3_5", "gptoss", "gemma4", "glm4moe",
                                         "glm4_7", "deepseekv3_v5", "lfm2", "lfm2_2_5_v3",
                                         "olmo3_instruct"),
                         [](const auto& named) { return std::string(named.param); });

TEST(OptionalCalls, AStrictToolIsHeldToItsParametersOnceItsCallHasBegun) {
  Trial trial("{% for m in messages %}{{ m.content }}{% endfor %}");
  trial.format = trial.model.format(kLoomTools);
  const auto call = [](std::string_view name, std::string_view arguments) {
    return fmt::format("<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>", name,
                       arguments);
  };
  const std::string right = call("weave", R"({"rows": [], "yarn": ""})");
  EXPECT_TRUE(trial.accepts("No <tool> is \"needed\"."));
  EXPECT_TRUE(trial.accepts("Wait.\n" + right + "\n" + call("rest", R"({"any": 1})")));
  EXPECT_FALSE(trial.accepts("Wait.\n" + call("weave", "{}")));
  trial.rules.parallel_calls = false;
  EXPECT_TRUE(trial.accepts(right));
  EXPECT_FALSE(trial.accepts(right + "\n" + right));
  trial.rules = schema_rules(R"({"const": 1})");
  EXPECT_TRUE(trial.accepts("1") && trial.accepts(right) && !trial.accepts("2"));
  trial.rules = {.calls = Calls::kNone};
  EXPECT_TRUE(trial.accepts("No.") && !trial.accepts(right));
  trial.rules = {.calls = Calls::kRequired, .tool = "spin"};
  EXPECT_TRUE(refuses([&] { trial.start(); }, {"no tool named \"spin\""}));
  trial.rules = {};
  trial.format = trial.model.format(Json::array({kLoomTools[0]}));
  EXPECT_EQ(trial.start(), nullptr);
}

}  // namespace
}  // namespace weft
