#pragma once

// The cross-entropy loss, over a whole vocabulary or one that is split among ranks.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// A soft cap keeps logits within ±cap. A cap of 0 is none.
WEFT_SCALAR float capped_logit(float cap, float logit) {
  return cap > 0 ? cap * tanhf(logit / cap) : logit;
}

// The cap's slope where its result is `capped`.
WEFT_SCALAR float logit_cap_slope(float cap, float capped) {
  return cap > 0 ? 1 - (capped / cap) * (capped / cap) : 1;
}

// Caps the logits in place, for generation. The losses apply a cap as they read.
struct CapLogits {
  float cap = 0;
  Tensor logits;

  Signature signature() {
    return {"cap_logits", {like("logits", logits, kUpdate, logits)}, elements(logits)};
  }
};

// One rank's part of a loss whose vocabulary is split: stats[i] = the log of the summed
// exponentials of logits[i], and the target's logit, or 0 if targets[i] is negative.
struct ShardLoss {
  int64_t vocab = 0;
  Tensor logits, targets;
  Tensor stats;   // fp32 [rows, 2]
  float cap = 0;  // As in CrossEntropy.

  Signature signature() {
    return {
        "shard_loss",
        {shaped("logits", logits, kRead, logits.dtype, logits.rows, std::max(vocab, logits.cols)),
         indices("targets", targets, logits.rows),
         shaped("stats", stats, kWrite, kF32, logits.rows, 2)},
        elements(logits)};
  }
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
  float cap = 0;  // The softmax is of the capped logits, and the gradient that of the given ones.

  Signature signature() {
    return {"cross_entropy",
            {indices("targets", targets, logits.rows),
             optional(shaped("weights", weights, kRead, kF32, 1, logits.rows)),
             optional(shaped("shards", shards, kRead, kF32, shards.rows, 2)),
             shaped("losses", losses, kWrite, kF32, 1, logits.rows),
             shaped("logits", logits, weights ? kUpdate : kRead, logits.dtype, logits.rows,
                    std::max(vocab, logits.cols))},
            elements(logits)};
  }
};

// A token's loss is logsumexp - target_logit.
struct LossTerms {
  float logsumexp, target_logit;
};

// Of row `row`, from CrossEntropy's `shards`, in which each rank has `rows` of `all_rows`.
WEFT_SCALAR LossTerms join_shards(const float* shards, int64_t all_rows, int64_t rows,
                                  int64_t row) {
  float peak = shards[2 * row];
  for (int64_t i = row; i < all_rows; i += rows) peak = fmaxf(peak, shards[2 * i]);
  float total = 0;
  float target_logit = 0;
  for (int64_t i = row; i < all_rows; i += rows) {
    total += expf(shards[2 * i] - peak);
    target_logit += shards[2 * i + 1];
  }
  return {peak + logf(total), target_logit};
}

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::CapLogits& op) {
  const View logits = op.logits;
  const float cap = op.cap;
  for_each_element(launcher, op.logits.rows, op.logits.cols, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    logits.put(r, c, ops::capped_logit(cap, logits(r, c)));
  });
}

// Reads logits through their cap.
struct CappedView {
  View stored;
  float cap;

  WEFT_DEVICE float operator()(int64_t row, int64_t col) const {
    return ops::capped_logit(cap, stored(row, col));
  }
};

// A negative target has the logit 0.
template <class Team>
WEFT_DEVICE ops::LossTerms loss_terms(const Team& team, const CappedView& logits, int64_t row,
                                      int vocab, int target) {
  const float target_logit = target >= 0 ? logits(row, target) : 0;
  const float peak = team.largest(vocab, [&](int id) { return logits(row, id); });
  const float total = team.sum(vocab, [&](int id) { return expf(logits(row, id) - peak); });
  return {peak + logf(total), target_logit};
}

template <class Launcher>
void launch(Launcher& launcher, const ops::ShardLoss& op) {
  const CappedView logits{op.logits, op.cap};
  const TypedView<int32_t> targets = op.targets;
  const TypedView<float> stats = op.stats;
  const int vocab = op.vocab;
  for_each_row(launcher, op.logits.rows, vocab, [=] WEFT_DEVICE(auto team, int64_t r) {
    const ops::LossTerms terms = loss_terms(team, logits, r, vocab, targets[r]);
    if (!team.leads()) return;
    stats(r, 0) = terms.logsumexp;
    stats(r, 1) = terms.target_logit;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::CrossEntropy& op) {
  const CappedView logits{op.logits, op.cap};
  const TypedView<int32_t> targets = op.targets;
  const TypedView<float> weights = op.weights, shards = op.shards, losses = op.losses;
  const int64_t rows = op.logits.rows, shard_rows = op.shards.rows;
  const int vocab = op.vocab, padded = op.logits.cols;
  for_each_row(launcher, rows, vocab, [=] WEFT_DEVICE(auto team, int64_t r) {
    const int target = targets[r];
    const ops::LossTerms terms = shards ? ops::join_shards(&shards[0], shard_rows, rows, r)
                                        : loss_terms(team, logits, r, vocab, target);
    if (team.leads()) losses[r] = terms.logsumexp - terms.target_logit;
    if (!weights) return;
    const float weight = weights[r];
    team.barrier();  // All have read the target's logit.
    team.each(padded, [&](int id) {
      const float logit = logits(r, id);
      const float grad = expf(logit - terms.logsumexp) - (id == target ? 1.0F : 0.0F);
      logits.stored.put(r, id,
                        id < vocab ? grad * weight * ops::logit_cap_slope(logits.cap, logit) : 0);
    });
  });
}

}  // namespace weft::kernels
