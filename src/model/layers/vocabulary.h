#pragma once

#include "model/builder.h"
#include "model/pass.h"

namespace weft {

// Takes the place of the cross-entropy of some rows, of which the first is supervised token
// `first`.
using Criterion = std::function<void(const ops::CrossEntropy& rows, int64_t first)>;

// A table with a row for each token id, shared out among the tensor-parallel ranks: the embedding,
// the head, or both. Its unit must be open.
class Vocabulary {
 public:
  // Under LoRA the table is frozen, but for the rows of `trained_tokens`.
  Vocabulary(const Builder& builder, const Weight& table, std::span<const int32_t> trained_tokens,
             bool is_head = false);

  // As the embedding: this rank's share of [tokens, width].
  Tensor look_up(const Pass& pass) const;
  void look_up_backward(const Pass& pass, const Tensor& grad) const;

  // As the head. hidden: [supervised tokens, width] -> fp32 [supervised tokens, ids]
  void logits(const Pass& pass, const Tensor& hidden, const Tensor& out) const;
  // Each token's loss: fp32 [1, supervised tokens]. With `weights`, it goes on backward
  // from the sum of weights * losses, and overwrites `hidden` with this rank's share of its
  // gradient. Only some rows' logits exist at once.
  Tensor losses(const Pass& pass, const Tensor& hidden, const Tensor& weights,
                const Criterion& criterion) const;

  const Unit& unit() const { return unit_; }
  bool learns() const { return !learner()->frozen; }

 private:
  // Trained rows that are neighbours both in this rank's table and among the trained ones.
  struct Run {
    int64_t in_table, in_trained, count;
  };

  const Parameter* learner() const { return trained_ != nullptr ? trained_ : table_; }
  // The table with the trained rows copied into their places.
  Tensor table(const Weights& weights, const Rows& rows) const;
  // Each takes the gradient that `loss` has left, and overwrites loss.hidden with that of its own.
  void backward(const Pass& pass, const ops::LogitLoss& loss, const Tensor& trained_room) const;
  void backward_in_fp8(const Pass& pass, const Rows& chunk, const ops::LogitLoss& loss) const;
  void add_trained_gradients(const Pass& pass, const Tensor& grad_logits, const Tensor& hidden,
                             const Tensor& room) const;

  const Unit& unit_;
  VocabularyShard shard_;
  float logit_cap_;
  const Parameter* table_;
  const Parameter* trained_ = nullptr;  // [trained tokens, width], whole on every rank.
  std::vector<Run> runs_;
};

}  // namespace weft
