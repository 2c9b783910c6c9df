#pragma once

#include "model/model.h"

namespace weft {

using Tokens = std::vector<int32_t>;

struct GeneratorSettings {
  int64_t slots = 1;     // Sequences that grow side by side.
  int64_t capacity = 0;  // Tokens in each, prompt included.
};

// A model for generating alone. Refuses one that doesn't fit on the device with its cache.
std::unique_ptr<Model> make_model(Backend& backend, const ModelConfig& config, const Lora& lora,
                                  DType precision, const GeneratorSettings& settings);

// Generates with a KV cache, from a model that is whole on one device.
class Generator {
 public:
  // It borrows `model`. If the weights change, forget() must follow.
  Generator(Model& model, const GeneratorSettings& settings);

  // Empties the cache.
  void forget() { cached_.assign(settings_.slots, {}); }
  int64_t capacity() const { return settings_.capacity; }

  // Continues one prompt in each slot until `take` returns false for it or it fills its slot. What
  // a prompt shares with the slot's earlier text is not computed again, unless a recurrent state
  // has gone past it.
  void generate(const std::vector<Tokens>& prompts, const ops::Sampling& sampling,
                const std::function<bool(int64_t slot, int32_t token)>& take);

 private:
  Pass pass_over(const Rows& tokens, const Inputs& inputs) const;
  Inputs upload(const Rows& tokens, const InputSource& source) const;
  Tensor mark_seen(const std::vector<Tokens>& prompts);
  // `text` begins a sequence of `length` tokens.
  void prefill(int32_t slot, const Tokens& text, int64_t length);

  Model& model_;
  Backend& backend_;
  GeneratorSettings settings_;
  std::vector<Tensor> rope_tables_;
  KvCache cache_;
  std::vector<Tokens> cached_;             // [slots]
  std::vector<int64_t> first_angle_rows_;  // With which each slot's tokens were rotated.
  Tensor sampled_;                         // int32 [1, slots]
  Tensor seen_;                            // int32 [slots, vocab], for the repetition penalty.
};

}  // namespace weft
