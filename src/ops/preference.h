#pragma once

#include "kernels/launch.h"
#include "ops/activation.h"

namespace weft::ops {

// DPO's margin for a pair, from each reply's summed token losses (its negative log-probability).
template <class T>
WEFT_SCALAR T preference_margin(T beta, T chosen, T rejected, T reference_chosen,
                                T reference_rejected) {
  return beta * ((reference_chosen - chosen) - (reference_rejected - rejected));
}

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

  Signature signature() {
    return {"preference",
            {shaped("losses", losses, kRead, kF32, 1, losses.cols),
             indices("starts", starts, totals.cols + 1),
             optional(like("reference", reference, kRead, totals), present(weights)),
             shaped("totals", totals, kWrite, kF32, 1, totals.cols / 2 * 2),
             optional(like("weights", weights, kWrite, losses), present(reference))},
            elements(losses)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Preference& op) {
  const TypedView<float> losses = op.losses, totals = op.totals;
  const TypedView<float> reference = op.reference, weights = op.weights;
  const TypedView<int32_t> starts = op.starts;
  const int64_t pairs = op.totals.cols / 2;
  const float beta = op.beta, scale = op.scale;
  // A sequence's total must not depend on the rest of the batch, so the teams' size doesn't.
  constexpr int64_t kUsualLength = 256;
  for_each_row(launcher, pairs, kUsualLength, [=] WEFT_DEVICE(auto team, int64_t pair) {
    const int64_t s = 2 * pair;
    const int begin = starts[s], middle = starts[s + 1], end = starts[s + 2];
    const float chosen = team.sum(middle - begin, [&](int i) { return losses[begin + i]; });
    const float rejected = team.sum(end - middle, [&](int i) { return losses[middle + i]; });
    if (team.leads()) {
      totals[s] = chosen;
      totals[s + 1] = rejected;
    }
    if (!reference) return;
    const float margin =
        ops::preference_margin(beta, chosen, rejected, reference[s], reference[s + 1]);
    const float weight = scale * beta * ops::sigmoid(-margin);
    team.each(end - begin,
              [&](int i) { weights[begin + i] = begin + i < middle ? weight : -weight; });
  });
}

}  // namespace weft::kernels
