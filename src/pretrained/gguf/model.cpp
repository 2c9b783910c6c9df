#include "pretrained/gguf/model.h"

#include <algorithm>

#include "core/log.h"

namespace weft {

bool GgufLayer::has(const std::string& weight_name) const {
  return model.has(weights_prefix + weight_name);
}

GgufValues GgufLayer::weight(const std::string& name) const {
  return model.weight(weights_prefix + name);
}

void GgufLayer::add(const std::string& name, GgufValues values) const {
  model.add(prefix + name, std::move(values));
}

void GgufLayer::add_module(const std::string& name, const std::string& module,
                           const Indices& outputs) const {
  for (const std::string suffix : {".weight", ".bias"}) {
    if (suffix == ".bias" && !has(module + suffix)) continue;
    const GgufValues all = weight(module + suffix);
    add(name + suffix, outputs.empty() ? all : all.outputs(outputs));
  }
}

void GgufLayer::add_norm(const std::string& name, const std::string& module) const {
  model.add_norm(prefix + name, weights_prefix + module);
}

GgufModel::GgufModel(const ModelFiles& files, GgufArchitecture given)
    : config(files.config),
      architecture(std::move(given)),
      path_(files.path),
      sizes_(config.layers.size()),
      metadata_{{"general.architecture", architecture.name}} {
  for (const Weight& each : list_weights(config, {}, false)) weights_[each.name] = each;
  add("token_embd.weight", weight(config.embedding().name));
}

std::vector<GgufLayer> GgufModel::layers() {
  std::vector<GgufLayer> all;
  all.reserve(sizes_.size());
  for (int64_t i = 0; i < std::ssize(sizes_); ++i) {
    all.push_back({*this, config.layers[i], sizes_[i], i, fmt::format("blk.{}.", i),
                   fmt::format("{}{}.{}.", config.names.body, config.names.blocks, i)});
  }
  return all;
}

void GgufModel::finish() {
  using enum GgufArchitecture::Head;
  add_norm(architecture.final_norm, config.names.body + config.names.final_norm);
  require(config.tied || architecture.head != kAlwaysTied, "head without tie_word_embeddings");
  if (!config.tied || architecture.head == kAlwaysStored)
    add("output.weight", weight(config.head().name));
  for (const auto& [name, each] : weights_)
    require(used_weights_.contains(name), fmt::format("place for `{}`", name));

  set_count("block_count", std::ssize(sizes_));
  set_count("embedding_length", config.width);
  set(config.final_norm.kind == ops::NormKind::kRms ? "attention.layer_norm_rms_epsilon"
                                                    : "attention.layer_norm_epsilon",
      config.final_norm.eps);
  set_sizes();
  set_windows();
}

void GgufModel::set_sizes() {
  std::vector<int32_t> kv_heads, intermediates;
  int64_t dense = 0;
  for (const GgufLayer::Sizes& layer : sizes_) {
    if (layer.mlp > 0 && layer.expert == 0 && config.sparse_layers() > 0) {
      require(architecture.has_leading_dense_layers && dense++ == std::ssize(kv_heads),
              "dense layers among its experts");
    }
    kv_heads.push_back(layer.kv_heads);
    intermediates.push_back(layer.mlp > 0 ? layer.mlp : layer.expert);
  }
  if (architecture.has_leading_dense_layers) set_count("leading_dense_block_count", dense);
  require(std::ranges::max(kv_heads) > 0, "layer_types without full_attention");
  const auto set_for_layers = [&](const char* key, const std::vector<int32_t>& counts) {
    const auto [least, most] = std::ranges::minmax(counts);
    architecture.has_sizes_by_layer&& least < most ? set(key, counts) : set_count(key, most);
  };
  set_for_layers("attention.head_count_kv", kv_heads);
  // Where there is one size for all layers, it is that of the dense ones.
  if (dense > 0) intermediates.resize(dense);
  set_for_layers("feed_forward_length", intermediates);
}

void GgufModel::set_windows() {
  using enum GgufArchitecture::Windows;
  int64_t context = config.max_positions;
  std::vector<bool> sliding;
  for (const GgufLayer::Sizes& layer : sizes_) {
    sliding.push_back(layer.window > 0);
    if (layer.window == 0) continue;
    if (architecture.windows == kNone) {  // A text that fits inside a window doesn't need it.
      context = std::min(context, layer.window);
    } else {
      set_count("attention.sliding_window", layer.window);
    }
  }
  set_count("context_length", context);
  if (context < config.max_positions) {
    note("warning: llama.cpp won't slide this model's window, so its context is set to {} tokens",
         context);
  }
  if (architecture.windows == kNone) return;
  require(std::ranges::count(sliding, true) > 0, "layer_types without a sliding_window");
  constexpr char kKey[] = "attention.sliding_window_pattern";
  architecture.windows == kListed ? set(kKey, sliding) : set_period(kKey, sliding);
}

void GgufModel::require(bool holds, std::string_view what) const {
  if (holds) return;
  refuse("{}: llama.cpp's {} has no {}, so this model can't be a GGUF. Use --format hf.",
         path_.string(), architecture.name, what);
}

void GgufModel::set(const std::string& key, const GgufValue& value) {
  const auto entry = metadata_.try_emplace(architecture.name + "." + key, value).first;
  require(entry->second == value, fmt::format("layers that differ in {}", key));
}

void GgufModel::set_period(const std::string& key, const std::vector<bool>& of_other_kind) {
  const int64_t count = std::ssize(of_other_kind);
  const int64_t period = std::ranges::find(of_other_kind, false) - of_other_kind.begin() + 1;
  for (int64_t i = 0; i < count; ++i) {
    require(period > 1 && period <= count && of_other_kind[i] == ((i + 1) % period != 0),
            "layer_types but those with full_attention in every n-th layer");
  }
  set_count(key, period);
}

GgufValues GgufModel::weight(const std::string& name) {
  if (!has(name)) fail("the model has no weight `{}`.", name);
  used_weights_.insert(name);
  return GgufValues::of(weights_.at(name));
}

void GgufModel::add(const std::string& name, GgufValues values) {
  if (tensor_names_.insert(name).second) tensors_.emplace_back(name, std::move(values));
}

void GgufModel::add_norm(const std::string& name, const std::string& module) {
  const float offset = config.final_norm.weight_offset;
  add(name + ".weight", weight(module + ".weight").mapped([=](float w) { return offset + w; }));
  if (has(module + ".bias")) add(name + ".bias", weight(module + ".bias"));
}

}  // namespace weft
