#pragma once

#include "core/error.h"
#include "model/config.h"
#include "model/lora.h"
#include "parallel/layout.h"
#include "weights/packed.h"

namespace weft {

// What a layer is built with. Through it, the layer declares its parameters and describes itself.
struct Builder {
  static constexpr double kMostValues =
      0x1p44;  // In one parameter. DeepSeek-V3's experts have 2^33.

  const ModelConfig& config;
  const Lora& lora;
  MeshCoordinate place;
  bool trainable;  // False for evaluation and generation.
  Unit& unit;
  LayerDescription& description;
  std::string prefix;  // Of the weights' names: "model.layers.3."
  int64_t layer = 0;

  // Whether all of it is trained beside the adapters.
  bool saves(const Parameter& parameter) const {
    return !lora.saved_weights.empty() &&
           std::ranges::all_of(parameter.pieces,
                               [&](const Piece& p) { return lora.saves(p.weight); });
  }

  // One that is quantized but doesn't fit the format, or whose weights are packed in different
  // ways, holds the same values plainly.
  Packing packing_of(const Parameter& parameter) const {
    if (!parameter.frozen || !parameter.may_be_packed) return {};
    const Packing stored = config.quantization.of(parameter.pieces.front().weight);
    const auto is_alike = [&](const Piece& piece) {
      return config.quantization.of(piece.weight) == stored && !lora.saves(piece.weight);
    };
    return stored && std::ranges::all_of(parameter.pieces, is_alike) ? fitted(stored, parameter)
                                                                     : Packing();
  }

  const Parameter* add(Parameter parameter) const {
    if (static_cast<double>(parameter.rows) * static_cast<double>(parameter.cols) > kMostValues) {
      refuse("config.json makes `{}` too large: {} × {}. Check its sizes.",
             parameter.pieces.front().weight.name, parameter.rows, parameter.cols);
    }
    // On one rank the placements are alike, and the optimizer then takes more at a time.
    if (place.layout.tp == 1) parameter.placement = Placement::kReplicated;
    parameter.is_adapter |= saves(parameter);
    parameter.frozen |= !trainable || (lora.rank > 0 && !parameter.is_adapter);
    parameter.packing = packing_of(parameter);
    return unit.add(std::move(parameter));
  }

  // A vector of which every tensor-parallel rank has all.
  const Parameter* add_vector(const std::string& name, int64_t size, float start,
                              Placement placement) const {
    return add({.cols = size,
                .pieces = {Piece::all_of({prefix + name, 1, size, Weight::Form::kVector})},
                .mean = start,
                .placement = placement});
  }

  // This rank's part of a vector that the ranks divide, to be added.
  Parameter split_vector(const std::string& name, int64_t size, bool stays_fp32 = false) const {
    const int64_t own = size / place.layout.tp;
    const Weight whole{prefix + name, 1, size, Weight::Form::kVector, stays_fp32};
    return {.cols = own,
            .pieces = {{whole, 0, place.tp() * own, 1, own}},
            .placement = Placement::kSplit};
  }

  // Of a parameter that acts on the residual stream's own rows.
  Placement on_stream() const {
    return place.splits_tokens() ? Placement::kPartial : Placement::kReplicated;
  }

  void gives(const SideValue& side) const { description.gives.push_back(side); }
  void takes(const SideValue& side) const { description.takes.push_back(side); }

  // This rank's share of `count` things that the tensor-parallel ranks divide among them.
  int64_t share_of(int64_t count, const char* what) const {
    description.splits.push_back({count, what});
    return count / place.layout.tp;
  }

  // Returns its index in Pass::rope_tables.
  int64_t add_rope(const RopeConfig& rope) const {
    std::vector<RopeConfig>& ropes = description.ropes;
    const int64_t index = std::ranges::find(ropes, rope) - ropes.begin();
    if (index == std::ssize(ropes)) ropes.push_back(rope);
    return index;
  }

  // Returns its index in KvCache::layers. Layers that give the same name get the same one.
  int64_t add_cache(const CacheSpec& cache, const std::string& shared_name = "") const {
    const int64_t index = std::ssize(description.caches);
    if (!shared_name.empty()) {
      const auto [entry, is_new] = description.shared_caches.try_emplace(shared_name, index);
      if (!is_new) return entry->second;
    }
    description.caches.push_back(cache);
    return index;
  }
};

}  // namespace weft
