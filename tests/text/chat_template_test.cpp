#include "text/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/parallel.h"
#include "core/random.h"
#include "support/testing.h"
#include "text/conversation.h"
#include "text/jinja/template.h"

namespace weft {
namespace {

using test::refuses;
using Strings = std::vector<std::string>;

constexpr int32_t kEnd = 256;
constexpr std::string_view kLoop =
    "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}";

// The user and the assistant in turn.
Json conversation(const Strings& contents) {
  Json messages = Json::array();
  for (const std::string& content : contents) {
    messages.push_back(
        {{"role", messages.size() % 2 ? "assistant" : "user"}, {"content", content}});
  }
  return messages;
}

class Chat : public testing::Test {
 protected:
  ChatTemplate load(std::string_view source) const {
    if (!source.empty()) folder_.write("chat_template.jinja", source);
    return ChatTemplate::load(folder_.path(), tokenizer_);
  }

  Strings learned(const ChatTemplate::Encoded& encoded) const {
    Strings runs;
    for (size_t i = 0; i < encoded.ids.size(); ++i) {
      if (encoded.learned[i] == 0) continue;
      if (i == 0 || encoded.learned[i - 1] == 0) runs.emplace_back();
      runs.back() += encoded.ids[i] == kEnd ? '$' : static_cast<char>(encoded.ids[i]);
    }
    return runs;
  }

  test::TempFolder folder_;
  Tokenizer tokenizer_ =
      (test::write_byte_tokenizer(folder_.path()), Tokenizer::load(folder_.path()));
};

TEST_F(Chat, GoesOnAfterAReplyHoweverEarlierTurnsAreRewritten) {
  const auto after = [&](std::string_view source, const Json& reply, const Json& answer) {
    Json messages = conversation({"."});
    messages.insert(messages.end(), {reply, answer});
    return tokenizer_.decode(load(source).after_reply({.messages = messages}));
  };
  const Json said = {{"role", "assistant"}, {"content", "."}};
  const Json more = {{"role", "user"}, {"content", "More"}};
  const std::string end(tokenizer_.token(kEnd));
  EXPECT_EQ(after(kLoop, said, more), end + "\n<user>More" + end + "\n<assistant>");

  // The result's header repeats the call's name, and only the last question has a mark.
  constexpr std::string_view kWithCalls =
      "{% for m in messages %}<{{ m.role }}{{ '!' if loop.last }}"
      "{{ messages[loop.index0 - 1].tool_calls[0].function.name if m.role == 'tool' }}>"
      "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
      "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
  const Json call = Json::parse(R"({"role": "assistant", "content": "",
      "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {}}}]})");
  EXPECT_EQ(after(kWithCalls, call, {{"role", "tool"}, {"content", "4"}}),
            end + "<tool!add>4" + end + "<assistant>");
}

TEST_F(Chat, TheDefaultEndsEachReplyWithTheEndToken) {
  const ChatTemplate chat = load("");
  EXPECT_TRUE(chat.is_default());
  EXPECT_EQ(chat.end_of_turn_ids(), std::vector{kEnd});
  const Json messages = conversation({"Hi", "Hello", "Hello", ""});
  const auto encoded = chat.encode({.messages = messages});
  EXPECT_EQ(encoded.text,
            "User: Hi\n\nAssistant: Hello<|endoftext|>\n\n"
            "User: Hello\n\nAssistant:<|endoftext|>\n\n");
  EXPECT_EQ(learned(encoded), (Strings{" Hello$", "$"}));

  const ChatTemplate saved = load(chat.source());
  EXPECT_FALSE(saved.is_default());
  EXPECT_EQ(saved.encode({.messages = messages}).ids, encoded.ids);
}

TEST_F(Chat, TrainingLearnsWhatFollowsThePromptOfGeneration) {
  for (const std::string_view source : {std::string_view(), kLoop}) {
    const ChatTemplate chat = load(source);
    const auto prompt =
        chat.encode({.messages = conversation({"Hi"})}, {.add_generation_prompt = true}).ids;
    const auto whole = chat.encode({.messages = conversation({"Hi", "Hi"})});
    const auto first_learned = std::ranges::find(whole.learned, 1) - whole.learned.begin();
    EXPECT_EQ(prompt, std::vector(whole.ids.begin(), whole.ids.begin() + first_learned));
  }
}

// The end token also starts the text and ends the user's turns.
TEST_F(Chat, LearnsByPositionWhateverTheMessagesHold) {
  const ChatTemplate chat = load("{{ bos_token }}" + std::string(kLoop));
  const Strings words = {"", "a", "<assistant>", "<|endoftext|>", "<|endof", "text|>", "{{ x }}"};
  parallel_for(200, 10, [&](int64_t begin, int64_t end) {
    for (int64_t seed = begin; seed < end; ++seed) {
      const RandomKey key{static_cast<uint64_t>(seed)};
      Strings contents;
      Strings replies;
      for (uint64_t i = 0; i < 6; ++i) {
        contents.push_back(words[key.bits(i) % 7] + words[key.bits(i + 6) % 7]);
        if (i % 2 == 1) replies.push_back(contents.back() + "$");
      }
      const auto encoded = chat.encode({.messages = conversation(contents)});
      EXPECT_EQ(learned(encoded), replies);
      EXPECT_EQ(std::ranges::count(encoded.ids, kEnd), 7);
      EXPECT_EQ(
          learned(chat.encode({.messages = conversation(contents)}, {.last_turn_only = true})),
          Strings{replies.back()});
    }
  });
}

TEST_F(Chat, ATypedSpecialTokenStaysTextThroughEveryOperation) {
  const Json messages = conversation({" a<|endoftext|>"});
  const Json tools = parse_json(R"([{"<|endoftext|>": 1}])", "tools");
  for (const char* expression :
       {"c", "c[1:] ~ 1", "c.split('a') | join", "c | replace('a', 'b') | lower", "c | tojson",
        "[c]", "c[::-1][::-1]", "c | list | join | indent", "tools | tojson", "tools[0] | first"}) {
    const auto chat =
        load(fmt::format("{{% set c = messages[0].content %}}{{{{ {} }}}}", expression));
    EXPECT_EQ(std::ranges::count(chat.encode({messages, tools}).ids, kEnd), 0) << expression;
    const auto parsed = chat.encode({messages, tools}, {.parse_special_in_content = true});
    EXPECT_EQ(std::ranges::count(parsed.ids, kEnd), 1) << expression;
  }
}

TEST_F(Chat, FindsRepliesHoweverTheTemplateGetsToThem) {
  for (const char* source :
       {"{% for i in range(messages | length) %}{{ messages[i].role }}: {{ messages[i].content }}"
        "{{ eos_token }}{% endfor %}",
        "{% set all = namespace(text='') %}{% for m in messages %}"
        "{% set all.text = all.text + m.role + m.content + eos_token %}{% endfor %}{{ all.text }}",
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n\n{% endfor %}",
        "{% macro show(all) %}{% for m in all %}{{ m.role }}>{{ m.content }}{{ eos_token }}"
        "{% endfor %}{% endmacro %}{{ show(messages) | trim }}"}) {
    EXPECT_EQ(learned(load(source).encode({.messages = conversation({"a", "a", "b", "c"})})),
              (Strings{"a$", "c$"}))
        << source;
  }
}

TEST_F(Chat, StopsAtTheTokensOfTheGenerationConfigToo) {
  folder_.write("generation_config.json", R"({"eos_token_id": [10, 256, 9999]})");
  EXPECT_EQ(load(kLoop).end_of_turn_ids(), (std::vector{kEnd, 10}));
}

TEST_F(Chat, TheClockIsTheOneThatItIsGiven) {
  folder_.write("chat_template.jinja", "{{ strftime_now('%a %d %b %Y, %H:%M') }}");
  const auto chat =
      ChatTemplate::load(folder_.path(), tokenizer_, {.clock = "2024-02-29 23:59:00"});
  EXPECT_EQ(chat.encode({.messages = conversation({"a"})}).text, "Thu 29 Feb 2024, 23:59");
}

TEST_F(Chat, RefusesMalformedConversations) {
  const ChatTemplate chat = load("{{ '>' + messages[0]['content'] }}");
  const auto encode = [&](const char* messages) {
    chat.encode({.messages = parse_json(messages, "text")});
  };
  EXPECT_TRUE(refuses([&] { encode("[]"); }, {"list of messages"}));
  EXPECT_TRUE(refuses([&] { encode("[1]"); }, {"\"role\""}));
  EXPECT_TRUE(refuses([&] { encode(R"([{"role": "user"}])"); },
                      {"chat_template.jinja", "line 1", "'content' is missing"}));
}

std::string render(const std::string& source) {
  const jinja::Limits limits{.steps = 200000, .text_bytes = 10000};
  return jinja::Template(source, "t.jinja").render({}, {.limits = limits}).bytes();
}

TEST(Jinja, RefusesWithTheLine) {
  const std::string grow = "\n{% set n = namespace(x=[0]) %}{% for i in range(999) %}{% set n.x = ";
  const std::pair<std::string, std::string> cases[] = {
      {"\n{% if 1 %}", "{% endif %} is missing"},
      {"\n{{ 'a }}", "not closed"},
      {"\n{% include 'other' %}", "not implemented"},
      {"\n{{ 1 | wordwrap }}", "'wordwrap' is not implemented"},
      {"\n{% break %}", "outside a loop"},
      {"\n{{ a.b }}", "'a' is missing"},
      {"\n{{ 1 // 0 }}", "zero"},
      {"\n{{ 2 ** 64 }}", "64 bits"},
      {"\n{{ 'a' * 99999 }}", "10000 bytes"},
      {"\n{{ " + std::string(9999, '(') + " }}", "deeper"},
      {"\n{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "deeper"},
      {"\n{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}", "steps"},
      {grow + "[n.x] %}{% endfor %}", "deeper"},
      {grow + "n.x + n.x %}{% endfor %}", "steps"}};
  for (const auto& example : cases) {
    EXPECT_TRUE(refuses([&] { render(example.first); }, {"t.jinja", "line 2", example.second}));
  }
}

TEST(Jinja, AnySoupOfTokensRendersOrIsRefused) {
  const Strings values = {"1", "-2", "0.5", "'é'", "''", "[1, 'a']", "{'a': 1}", "none", "x"};
  const Strings links = {"+",        "*",          "//",         "%",      "**",       "~",
                         "<",        "in",         "or",         "if",     "| join ~", "| sort +",
                         "[::-1] ~", "| tojson *", ".split() +", "| int -"};
  int rendered = 0;
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    const auto pick = [&](const Strings& all, int i) {
      return all[RandomKey{seed}.bits(i) % all.size()];
    };
    const std::string source =
        fmt::format("{{{{ {} {} {} {} {} }}}}", pick(values, 0), pick(links, 1), pick(values, 2),
                    pick(links, 3), pick(values, 4));
    try {
      EXPECT_EQ(render(source), render(source));
      ++rendered;
    } catch (const InputError& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("t.jinja")) << source;
    }
  }
  EXPECT_GT(rendered, 300);
}

}  // namespace
}  // namespace weft
