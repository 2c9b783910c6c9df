#pragma once

// Tokens that a model has yet to learn. Their rows get a start from which they can be learned. LoRA
// freezes the embedding and the head, so there those rows are trained beside the adapters.

#include "data/dataset.h"
#include "pretrained/model_files.h"
#include "text/tokenizer.h"

namespace weft {

// fp32 [ids, cols]
Tensor read_rows(const RegionSource& weights, const Weight& table, std::span<const int32_t> ids);

// fp32 [1, cols], over a few thousand evenly spread rows.
Tensor mean_row(const RegionSource& weights, const Weight& table);

// Ids, ascending. docs/post-training.md says how they are told.
struct NewTokens {
  std::vector<int32_t> all;
  std::vector<int32_t> blank;  // Those among them whose rows hold nothing that is worth keeping.
};
NewTokens find_new_tokens(const ModelFiles& model, const Dataset& data);

// Gives each blank token a row of `table` that points as the pieces that spell it do, and is as far
// from the mean row as they are. A row at the mean is never the likeliest, whatever the layers
// before the head learn, and a short fine-tune can't move it far enough.
void start_blank_rows(RegionSource& weights, const Weight& table, const Tokenizer& tokenizer,
                      std::span<const int32_t> blank);

}  // namespace weft
