#pragma once

#include "model/block.h"
#include "model/vocabulary.h"
#include "weights/parameter_store.h"

namespace weft {

// One rank's part of the model: the embedding, blocks and head of the chunks that its stage holds.
class Decoder {
 public:
  // What one chunk's backward pass needs.
  struct Saved {
    std::vector<Block::Saved> blocks;
    Norm::Saved final_norm;
  };

  // Declares the parameters, and allocates nothing.
  Decoder(ModelConfig config, Lora lora, const MeshCoordinate& place, bool trainable);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // Makes room for the parameters on `backend`, for sequences of up to `positions` tokens.
  void allocate(Backend& backend, const Groups& groups, DType dtype, int64_t positions);
  ParameterStore& store() { return *store_; }

  const ModelConfig& config() const { return config_; }
  const Lora& lora() const { return lora_; }
  const std::deque<Unit>& units() const { return units_; }

  // `in` is the stream from the chunk before, and absent for the first. Gives the stream for the
  // next, or from the last chunk the head's input: [selected tokens, width].
  Tensor forward(const Step& step, int chunk, Tensor in, Saved& saved);
  // The same, mirrored. `complete` marks the step's last micro-batch.
  Tensor backward(const Step& step, int chunk, Tensor grad, Saved saved, bool complete);

  // The head, as Vocabulary has it. logits() takes the step over the rows of `hidden`, and losses()
  // that of the whole micro-batch.
  Tensor logits(const Step& step, const Tensor& hidden);
  Tensor losses(const Step& step, const Tensor& hidden, const Tensor& weights = {},
                bool complete = false);

 private:
  Builder new_unit(std::string prefix);
  Tensor embed(const Step& step);
  void embed_backward(const Step& step, const Tensor& grad, bool complete);
  Tensor select(const Step& step, const Stream& x, Saved& saved);
  Gradient select_backward(const Step& step, const Tensor& grad, const Saved& saved, bool complete);
  bool is_last(int chunk) const { return chunk == place_.layout.chunks() - 1; }

  ModelConfig config_;
  Lora lora_;
  MeshCoordinate place_;
  bool trainable_;
  std::deque<Unit> units_;
  std::optional<ParameterStore> store_;
  Tensor angles_;

  std::shared_ptr<const Vocabulary> embedding_, head_;  // The same one, if tied and on one stage.
  const Unit* positions_unit_ = nullptr;
  const Parameter* positions_ = nullptr;
  std::map<int, std::vector<Block>> chunks_;
  const Unit* final_unit_ = nullptr;
  std::optional<Norm> final_norm_;
};

// The step over the tokens that the head sees.
inline Step selected(const Step& step) {
  return step.over(step.inputs->selected.cols, step.capacity);
}

// Chunk c has the layers [result[c], result[c + 1]).
std::vector<int64_t> chunk_bounds(const ModelConfig& config, const Layout& layout);

}  // namespace weft
