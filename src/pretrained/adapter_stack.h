#pragma once

// Several LoRA adapters of one model as a single adapter, for batches in which each token has its
// own. See ops::KeepOwnRanks.

#include "pretrained/model_files.h"

namespace weft {

// Refuses a folder that is no adapter of `base`, and one that has more than low-rank factors.
std::vector<ModelFiles> open_adapters(const std::vector<std::string>& folders,
                                      const ModelFiles& base);

// It adapts all that any of them does, and gives each the largest rank that any has.
Lora stacked_lora(std::span<const ModelFiles> adapters);
// Its factors: zeros where an adapter has none, and with each one's scale in its B.
RegionSource stacked_weights(std::span<const ModelFiles> adapters, const Lora& stacked);

}  // namespace weft
