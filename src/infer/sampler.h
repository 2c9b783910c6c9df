#pragma once

#include "infer/sequence.h"

namespace weft::infer {

// Turns a step's logits into tokens, each row by its own request's settings. The host prepares
// penalties and masks while the device is still computing the logits.
class Sampler {
 public:
  struct Row {
    Sequence* sequence;
    int64_t position;  // Of the token to come. One within the prompt is only scored.

    bool is_drawn() const { return position == std::ssize(sequence->tokens); }
  };

  // For up to `rows` rows of `width` logits, of which `vocab` are real.
  Sampler(const Rows& memory, int64_t rows, int64_t vocab, int64_t width);

  // Where the head writes.
  const Tensor& logits() const { return logits_; }
  // A token's id is -1 if none could be drawn.
  std::vector<Token> sample(std::span<const Row> rows);

 private:
  struct Edits {
    std::vector<ops::LogitEdit> edits;
    std::vector<int32_t> masked;
    std::vector<uint32_t> masks;

    bool empty() const { return edits.empty() && masked.empty(); }
  };

  Edits edits_for(std::span<const Row> rows) const;
  void apply(const Edits& edits, const Tensor& logits);
  void draw(std::span<const Row> rows, const Tensor& logits, const Tensor& tokens);
  void score(std::span<const Row> rows, const Tensor& logits, const Tensor& ids,
             std::vector<Token>& tokens);
  // Returns the part of `room` that it fills: [rows, as many columns as that takes].
  template <class Value>
  Tensor upload(std::span<const Value> values, const Tensor& room, int64_t rows);

  Backend& backend_;
  int64_t vocab_;
  Tensor logits_, edited_;  // The second is a copy, for when the first must stay to be scored.
  Tensor edits_, masked_, masks_, draws_, tokens_, temperatures_, logprobs_, likeliest_;
};

}  // namespace weft::infer
