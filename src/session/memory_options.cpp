#include "session/memory_options.h"

#include <fmt/format.h>

#include "core/error.h"

namespace weft {
namespace {

constexpr std::pair<std::string_view, bool Offload::*> kOffloadParts[] = {
    {"activations", &Offload::activations},
    {"optimizer", &Offload::optimizer},
    {"weights", &Offload::weights}};

}  // namespace

std::optional<Offload> given_offload(const StepOptions& given) {
  using Words = std::vector<std::string>;
  if (given.offload.empty() || given.offload == Words{"auto"}) return {};
  Offload offload;
  if (given.offload == Words{"none"}) return offload;
  for (const std::string& word : given.offload) {
    const auto* part =
        std::ranges::find_if(kOffloadParts, [&](const auto& own) { return own.first == word; });
    if (part == std::end(kOffloadParts)) {
      refuse(
          "--offload {:?}: give any of activations, optimizer and weights, or only auto or none.",
          word);
    }
    offload.*part->second = true;
  }
  return offload;
}

std::vector<std::string_view> names_of(const Offload& offload) {
  std::vector<std::string_view> names;
  for (const auto& [name, part] : kOffloadParts) {
    if (offload.*part) names.push_back(name);
  }
  return names;
}

void apply_memory_options(const StepOptions& given, TrainerSettings& settings) {
  settings.offload = given_offload(given).value_or(Offload());
  settings.recompute_layers = given.recompute_layers;
  settings.mlp_tile = given.mlp_tile.value_or(0);
  const bool is_implied = settings.offload.activations || given.recompute_layers;
  settings.recompute = given.recompute.value_or(is_implied ? Recompute::kFull : Recompute::kNone);
  if (settings.offload.activations && settings.recompute != Recompute::kFull) {
    refuse(
        "--offload activations keeps only each block's input, so it needs --recompute full. Leave "
        "--recompute out.");
  }
  if (given.recompute_layers && settings.recompute == Recompute::kNone)
    refuse("--recompute-layers doesn't go with --recompute none. Leave one out.");
}

std::vector<std::string> memory_flags(const TrainerSettings& settings, const StepOptions& given) {
  std::vector<std::string> flags;
  if (!given.recompute) flags.push_back(fmt::format("--recompute {}", name_of(settings.recompute)));
  if (settings.recompute_layers && !given.recompute_layers)
    flags.push_back(fmt::format("--recompute-layers {}", *settings.recompute_layers));
  if (settings.mlp_tile > 0 && !given.mlp_tile)
    flags.push_back(fmt::format("--mlp-tile {}", settings.mlp_tile));
  if (settings.offload.any() && !given_offload(given))
    flags.push_back(fmt::format("--offload {}", fmt::join(names_of(settings.offload), ",")));
  return flags;
}

}  // namespace weft
