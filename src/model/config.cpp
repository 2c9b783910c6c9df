#include "model/config.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "model/builder.h"
#include "model/families.h"
#include "model/tape/var.h"
#include "model/wrappers.h"

namespace weft {
namespace {

struct Family {
  std::string_view name;
  ModelConfig (*read)(const Settings&);
};

constexpr Family kFamilies[] = {
#define WEFT_ENTRY(name) {#name, read_##name},
#include "families.inc"
#undef WEFT_ENTRY
};

bool has_experts(const LayerSpec& layer) { return layer.description().routing.has_value(); }

}  // namespace

Layer LayerSpec::build(const Builder& builder) const { return held_->build(builder); }

// A layer is described by building it.
LayerSpec ModelConfig::described(LayerSpec layer) const {
  Unit unit;
  layer.build({*this, Lora(), {}, false, unit, layer.held_->description});
  return layer;
}

void ModelConfig::append(const LayerSpec& layer, int64_t count) {
  const auto alike = std::ranges::find(layers, layer);
  const LayerSpec known = alike != layers.end() ? *alike : described(layer);
  layers.insert(layers.end(), count, known);
  for (const RopeConfig& rope : known.description().ropes)
    short_positions = std::max(short_positions, rope.short_positions());
}

std::vector<SideValue> ModelConfig::sides_reaching(int64_t layer) const {
  std::vector<SideValue> sides =
      prologue ? prologue->description().gives : std::vector<SideValue>();
  for (const LayerSpec& earlier : std::span(layers).first(layer))
    std::ranges::copy(earlier.description().gives, std::back_inserter(sides));
  std::set<std::string_view> taken;
  for (const LayerSpec& later : std::span(layers).subspan(layer)) {
    for (const SideValue& side : later.description().takes) taken.insert(side.name);
  }
  std::erase_if(sides, [&](const SideValue& side) { return !taken.contains(side.name); });
  return sides;
}

int64_t ModelConfig::positions() const {
  std::optional<int64_t> least;
  for (const LayerSpec& layer : layers) {
    for (const RopeConfig& rope : layer.description().ropes)
      least = std::min(least.value_or(INT64_MAX), rope.positions(max_positions));
  }
  return least.value_or(max_positions);
}

int64_t ModelConfig::sparse_layers() const { return std::ranges::count_if(layers, has_experts); }

Routing ModelConfig::routing() const {
  const auto sparse = std::ranges::find_if(layers, has_experts);
  return sparse != layers.end() ? sparse->description().routing.value_or(Routing()) : Routing();
}

ModelConfig read_config(const Settings& file) {
  const Settings json = text_settings(file);
  const Family* family = std::ranges::find(kFamilies, json.text("model_type"), &Family::name);
  if (family == std::end(kFamilies)) {
    std::string known;
    for (const Family& each : kFamilies) known += fmt::format(" {},", each.name);
    for (const Wrapper& each : kWrappers) known += fmt::format(" {},", each.name);
    json.reject("model_type",
                fmt::format("and weft implements{} and no other architecture", known));
  }
  if (!json.flag("is_causal", true)) json.reject("is_causal", "and weft's attention is causal");
  ModelConfig config = family->read(json);
  config.family = family->name;
  config.end_tokens = json.integers("eos_token_id");
  if (const Wrapper* wrapper = wrapper_of(file)) {
    config.wrapper = wrapper->name;
    config.names.body = kWrappedBody;
    config.published_body = wrapper->published_body;
  }
  return config;
}

}  // namespace weft
