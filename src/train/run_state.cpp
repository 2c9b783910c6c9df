#include "train/run_state.h"

#include <nlohmann/json.hpp>

namespace weft {
namespace {

constexpr std::pair<const char*, int64_t RunState::*> kCounters[] = {
    {"step", &RunState::step},
    {"updates", &RunState::updates},
    {"position", &RunState::position},
    {"tokens", &RunState::tokens},
    {"best_step", &RunState::best_step},
    {"evaluations_since_best", &RunState::evaluations_since_best}};
constexpr std::pair<const char*, int64_t Choices::*> kSizes[] = {
    {"row_length", &Choices::row_length},
    {"step_rows", &Choices::step_rows},
    {"batch", &Choices::batch},
    {"epochs", &Choices::epochs}};

}  // namespace

Json to_manifest(const RunState& state) {
  Json manifest = {{"best_loss", state.best_loss},
                   {"best_score", state.best_score},
                   {"validation", state.validation},
                   {"job", state.job}};
  for (const auto& [name, field] : kCounters) manifest[name] = state.*field;
  if (state.config) manifest["config"] = state.config->json();
  if (const std::optional<Choices>& choices = state.choices) {
    Json& json = manifest["choices"] = {{"seq", choices->seq ? Json(*choices->seq) : Json()},
                                        {"clock", choices->clock},
                                        {"mlp_tile", choices->mlp_tile},
                                        {"new_tokens", choices->new_tokens.all},
                                        {"blank_tokens", choices->new_tokens.blank}};
    for (const auto& [name, field] : kSizes) json[name] = *choices.*field;
  }
  return manifest;
}

RunState from_manifest(const Json& manifest) {
  RunState state{.best_loss = manifest.at("best_loss"),
                 .best_score = manifest.value("best_score", 0.0),
                 .validation = manifest.value("validation", ""),
                 .job = manifest.at("job")};
  for (const auto& [name, field] : kCounters) state.*field = manifest.at(name);
  if (manifest.at("version") == 1) {
    if (state.best_step == 0) state.best_step = RunState::kNoBest;
    return state;
  }
  state.config.emplace(manifest.at("config"), "the checkpoint's `config`");
  const Json& json = manifest.at("choices");
  Choices choices{.mlp_tile = json.value("mlp_tile", int64_t{0}),
                  .clock = json.at("clock"),
                  .new_tokens = {json.at("new_tokens"), json.at("blank_tokens")}};
  if (!json.at("seq").is_null()) choices.seq = json.at("seq").get<int64_t>();
  for (const auto& [name, field] : kSizes) choices.*field = json.at(name);
  state.choices = choices;
  return state;
}

}  // namespace weft
