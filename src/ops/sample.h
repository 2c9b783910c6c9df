#pragma once

// Draws each sequence's next token from its logits.

#include "core/random.h"
#include "ops/logits.h"

namespace weft::ops {

// How one row's token is drawn. The cuts apply in this order, after the temperature.
struct Draw {
  RandomKey key;
  float temperature = 0;  // 0 takes the likeliest token, the lowest id in a tie.
  int32_t top_k = 0;      // Keep logits no lower than the k-th largest. 0 keeps all.
  float top_p = 1;        // Keep those that have less than this probability above them.
  float min_p = 0;        // Keep those with at least this share of the likeliest one's probability.
  int64_t given = -1;     // If it is an id, nothing is drawn, and this is the row's token.

  WEFT_SCALAR bool cuts() const { return temperature > 0 && (top_k > 0 || top_p < 1 || min_p > 0); }
};

// Adding this to scaled logits and taking the largest draws from their softmax.
WEFT_SCALAR float gumbel_noise(RandomKey key, int64_t token) {
  return -logf(-logf((static_cast<float>(key.bits(token) >> 41) + 0.5F) * 0x1p-23F));
}

// tokens[i] = the kept id with the largest logit / temperature + gumbel_noise(key, id). A NaN
// counts as -infinity, and a row whose largest logit isn't finite gets -1.
struct Sample {
  int64_t vocab = 0;
  Tensor logits;  // fp32 [rows, at least vocab]
  Tensor draws;   // A Draw for each row.
  Tensor tokens;  // int32 [1, rows]

  Signature signature() {
    return {"sample",
            {logit_rows(logits, kRead, vocab), records<Draw>("draws", draws, logits.rows),
             shaped("tokens", tokens, kWrite, kI32, 1, logits.rows)},
            elements(logits)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

// The lowest index below `count` with the largest value(i).
template <class Team, class Value>
WEFT_DEVICE int argmax(const Team& team, int count, const Value& value) {
  float best = -INFINITY;
  int index = 0;
  team.each(count, [&](int i) {
    const float own = value(i);
    index = own > best ? i : index;
    best = own > best ? own : best;
  });
  return index_in(team.maximum(rank_with_index(best, index)));
}

// The highest value such that the logits at or above it weigh `needed`. Its rank is found bit by
// bit, which needs no sort.
template <class Team, class Weigh>
WEFT_DEVICE float highest_cut(const Team& team, const float* logits, int vocab, float needed,
                              const Weigh& weigh) {
  uint32_t rank = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const float least = value_at(rank | bit);
    const float found =
        team.sum(vocab, [&](int id) { return logits[id] >= least ? weigh(logits[id]) : 0; });
    if (found >= needed) rank |= bit;
  }
  return value_at(rank);
}

// The lowest logit that the cuts keep, in a row whose largest is `peak`.
template <class Team>
WEFT_DEVICE float lowest_kept(const Team& team, const float* logits, int vocab, float peak,
                              const ops::Draw& draw) {
  float lowest = -INFINITY;
  if (draw.top_k > 0 && draw.top_k < vocab) {
    lowest = highest_cut(team, logits, vocab, static_cast<float>(draw.top_k),
                         [](float) { return 1.0F; });
  }
  if (draw.top_p < 1) {
    const auto mass = [&](float logit) {
      return logit >= lowest ? expf((logit - peak) / draw.temperature) : 0;
    };
    // The likeliest token, whose mass is 1, is always kept.
    const float needed =
        fmaxf(1, draw.top_p * team.sum(vocab, [&](int id) { return mass(logits[id]); }));
    lowest = fmaxf(lowest, highest_cut(team, logits, vocab, needed, mass));
  }
  return fmaxf(lowest, peak + draw.temperature * logf(draw.min_p));
}

template <class Team>
WEFT_DEVICE int drawn_token(const Team& team, const float* logits, int vocab,
                            const ops::Draw& draw) {
  if (draw.given >= 0) return static_cast<int>(draw.given);
  const int likeliest = argmax(team, vocab, [&](int id) { return logits[id]; });
  const float peak = logits[likeliest];
  if (!(fabsf(peak) < INFINITY)) return -1;
  if (draw.temperature == 0) return likeliest;
  const float lowest = lowest_kept(team, logits, vocab, peak, draw);
  return argmax(team, vocab, [&](int id) {
    if (!(logits[id] >= lowest)) return -INFINITY;
    return logits[id] / draw.temperature + ops::gumbel_noise(draw.key, id);
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Sample& op) {
  const TypedView<float> logits = op.logits;
  const TypedView<int32_t> tokens = op.tokens;
  const ops::Draw* draws = ops::records_in<ops::Draw>(op.draws);
  const int vocab = op.vocab;
  for_each_row(launcher, op.logits.rows, vocab, [=] WEFT_DEVICE(auto team, int64_t r) {
    const int token = drawn_token(team, &logits(r, 0), vocab, draws[r]);
    if (team.leads()) tokens[r] = token;
  });
}

}  // namespace weft::kernels
