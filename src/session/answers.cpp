#include "session/answers.h"

#include "core/error.h"
#include "data/conversation.h"

namespace weft {
namespace {

Prompt prompt_of(const Json& given, const Prompter& prompter, const DataOptions& form) {
  const auto is_id = [](const Json& value) {
    return value.is_number_unsigned() && value <= INT32_MAX;
  };
  if (given.is_array() && std::ranges::all_of(given, is_id)) return {given.get<Tokens>()};
  if (given.is_string() && !form.chat && form.system.empty()) return prompter.plain(given);
  std::vector<std::string> unused;
  Json fields = given.is_object() ? given : Json{{"prompt", given}};
  if (!form.system.empty()) fields["system"] = form.system;
  return prompter.turn(to_conversation(fields, "completion", unused));
}

}  // namespace

Json answer_prompts(Engine& engine, const Prompter& prompter, const JobConfig& config,
                    const Json& prompts, const std::function<void()>& poll) {
  const int64_t samples = config.generation.samples.value_or(1);
  std::vector<Prompt> encoded;
  std::vector<Reply> replies(prompts.size() * samples);
  std::vector<Engine::Id> ids;
  try {
    for (size_t i = 0; i < prompts.size(); ++i) {
      try {
        encoded.push_back(prompt_of(prompts[i], prompter, config.data));
        for (int64_t sample = 0; sample < samples; ++sample) {
          Request request = prompter.request(
              encoded[i], i * GenerationOptions::kMostSamples + sample,
              [&place = replies[i * samples + sample]](Reply reply) { place = std::move(reply); });
          const float temperature = request.sampling.temperature;
          request.scoring = {.temperature =
                                 temperature < Sampling::kLeastTemperature ? 1 : temperature};
          ids.push_back(engine.submit(std::move(request)));
        }
      } catch (const InputError& error) {
        refuse("prompt {}: {}", i + 1, error.what());
      }
    }
    while (!engine.is_idle()) {
      engine.step();
      poll();
    }
  } catch (...) {
    for (const Engine::Id id : ids) engine.cancel(id);
    throw;
  }

  Json answers = Json::array();
  for (size_t i = 0; i < replies.size(); ++i) {
    const Reply& reply = replies[i];
    if (reply.finish == Finish::kFailed) fail("prompt {}: {}", i / samples + 1, prompter.failure());
    answers[i / samples].push_back({{"text", reply.text},
                                    {"prompt_ids", encoded[i / samples].ids},
                                    {"ids", reply.ids},
                                    {"logprobs", reply.logprobs},
                                    {"stop", reply.stop()}});
  }
  return answers;
}

}  // namespace weft
