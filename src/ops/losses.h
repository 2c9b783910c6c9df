#pragma once

// What is done with logits, and with gradients.

#include "ops/math.h"
#include "ops/signature.h"

namespace weft::ops {

// One rank's part of a loss whose vocabulary is split: stats[i] = the log of the summed
// exponentials of logits[i], and the target's logit, or 0 if targets[i] is negative.
struct ShardLoss {
  int64_t vocab = 0;
  Tensor logits, targets;
  Tensor stats;  // fp32 [rows, 2]
  Signature signature();
};

// losses[i] = -log softmax(logits[i])[targets[i]]. With `weights`, the logits are then overwritten
// by the gradient of the sum of weights[i] * losses[i], which is 0 in the padding.
struct CrossEntropy {
  int64_t vocab = 0;  // Columns from here on are padding.
  Tensor logits;
  Tensor targets;  // int32 [1, rows], each below vocab.
  Tensor weights;  // Optional, fp32 [1, rows].
  Tensor losses;   // fp32 [1, rows]
  // Optional, fp32 [ranks * rows, 2]: each rank's ShardLoss in turn. The softmax is then over all
  // their logits, and a target that another rank holds is negative.
  Tensor shards;
  Signature signature();
};

// DPO. totals[s] = the sum of sequence s's token losses; sequences 2p and 2p + 1 are pair p's
// chosen and rejected reply. With `reference`, each token's weight is the derivative, by its loss,
// of scale * the sum over pairs of -log sigmoid(preference_margin).
struct Preference {
  float beta = 0;
  float scale = 1;
  Tensor losses;              // fp32 [1, tokens]
  Tensor starts;              // int32 [1, sequences + 1]. A sequence may be empty.
  Tensor totals;              // fp32 [1, sequences]
  Tensor reference, weights;  // Optional, together: the reference's totals, and fp32 [1, tokens].
  Signature signature();
};

struct Sampling {
  float temperature = 0;  // 0 takes the likeliest token, the lowest id in a tie.
  int64_t top_k = 0;      // Keep logits no lower than the k-th largest. 0 keeps all.
  float top_p = 1;        // Then keep those that have less than this probability above them.
  RandomKey key;
  // Before all that, lowers the logits of tokens that the sequence already has. 1 is no penalty.
  float repetition_penalty = 1;

  WEFT_SCALAR float penalized(float logit) const {
    return logit < 0 ? logit * repetition_penalty : logit / repetition_penalty;
  }
};

// tokens[i] = the kept id with the largest
// logit / temperature + gumbel_noise(key.with(slots[i]).with(positions[i]), id).
struct Sample {
  Sampling sampling;
  int64_t vocab = 0;
  Tensor logits;            // fp32 [rows, at least vocab]
  Tensor slots, positions;  // int32 [1, rows]
  Tensor tokens;            // int32 [1, rows]
  // Optional, int32 [rows, vocab]: 1 for the ids that each row's sequence has, and 0 for the rest.
  // Their logits are first penalized, in place, and the new token is then marked too.
  Tensor seen;
  Signature signature();
};

// Updates master, mean and variance, and leaves grad zero for the next step. All are fp32 [1, n].
struct AdamW {
  AdamWRule rule{};
  Tensor master, grad, mean, variance;
  Tensor compute_weights;  // Optional, bf16: the new weights, for the products.
  Signature signature();
};

}  // namespace weft::ops
