#pragma once

#include <map>

#include "model/layers/vocabulary.h"
#include "model/tape/var.h"

namespace weft {

// One rank's part of a model as a function: the embedding, blocks and head of the chunks that its
// stage holds. It declares parameters, and runs on whatever Weights a pass brings.
class Decoder {
 public:
  Decoder(ModelConfig config, Lora lora, const MeshCoordinate& place, bool trainable);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const ModelConfig& config() const { return config_; }
  const Lora& lora() const { return lora_; }
  const std::vector<LoraTarget>& lora_targets() const { return description_.lora_targets; }
  const std::deque<Unit>& units() const { return units_; }

  // For Pass::rope_tables, and sequences of up to `positions` tokens. They lie in `arena` if there
  // is one.
  std::vector<Tensor> rope_tables(Backend& backend, int64_t positions,
                                  Arena* arena = nullptr) const;
  const std::vector<CacheSpec>& caches() const { return description_.caches; }

  // What passes between two chunks: the residual stream and then any side values, or their
  // gradients.
  using Carried = std::vector<Tensor>;
  // Memory for what passes between `chunk` and the one before it.
  Carried room_before(int chunk, const Rows& tokens) const;

  // `in` is empty for the first chunk. The last returns the head's input: [supervised tokens,
  // width].
  Carried forward(Pass& pass, int chunk, Carried in) const;
  // Plays the pass's tape: from the gradients of forward()'s result to those of its `in`.
  static Carried backward(Pass& pass, Carried grads);

  // The head, as Vocabulary has it.
  void logits(const Pass& pass, const Tensor& hidden, const Tensor& out) const;
  Tensor losses(const Pass& pass, const Tensor& hidden, const Tensor& weights,
                const Criterion& criterion) const;

 private:
  struct Block {
    std::string name;
    const Unit* unit;
    Layer layer;
  };

  Builder new_unit(std::string prefix, int64_t layer = 0);
  Var embed(Pass& pass) const;
  Var enter(Pass& pass, int chunk, Carried in) const;

  ModelConfig config_;
  Lora lora_;
  MeshCoordinate place_;
  bool trainable_;
  std::deque<Unit> units_;
  LayerDescription description_;  // Of all the blocks together.

  std::shared_ptr<const Vocabulary> embedding_, head_;  // The same one, if tied and on one stage.
  const Unit* positions_unit_ = nullptr;
  const Parameter* positions_ = nullptr;
  const Unit* prologue_unit_ = nullptr;
  Layer prologue_;
  std::map<int, std::vector<Block>> chunks_;
  std::vector<std::vector<SideValue>> sides_before_;  // For each chunk, and for the end.
  const Unit* final_unit_ = nullptr;
  Layer final_norm_;
};

}  // namespace weft
