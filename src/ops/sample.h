#pragma once

// Draws each sequence's next token from its logits.

#include "core/random.h"
#include "kernels/launch.h"
#include "kernels/rank.h"
#include "ops/signature.h"

namespace weft::ops {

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

// Adding this to scaled logits and taking the largest draws from their softmax.
WEFT_SCALAR float gumbel_noise(RandomKey key, int64_t token) {
  return -logf(-logf((static_cast<float>(key.bits(token) >> 41) + 0.5F) * 0x1p-23F));
}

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

  Signature signature() {
    return {"sample",
            {shaped("logits", logits, seen ? kUpdate : kRead, kF32, logits.rows,
                    std::max(vocab, logits.cols)),
             indices("slots", slots, logits.rows), indices("positions", positions, logits.rows),
             optional(shaped("seen", seen, kUpdate, kI32, logits.rows, vocab)),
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

// The lowest logit that top-k and top-p keep.
template <class Team>
WEFT_DEVICE float lowest_kept(const Team& team, const float* logits, int vocab,
                              const ops::Sampling& sampling) {
  float lowest = -INFINITY;
  if (sampling.top_k > 0 && sampling.top_k < vocab) {
    lowest = highest_cut(team, logits, vocab, static_cast<float>(sampling.top_k),
                         [](float) { return 1.0F; });
  }
  if (sampling.top_p >= 1) return lowest;
  const float peak = team.largest(vocab, [&](int id) { return logits[id]; });
  const auto mass = [&](float logit) {
    return logit >= lowest ? expf((logit - peak) / sampling.temperature) : 0;
  };
  // The likeliest token, whose mass is 1, is always kept.
  const float needed =
      fmaxf(1, sampling.top_p * team.sum(vocab, [&](int id) { return mass(logits[id]); }));
  return fmaxf(lowest, highest_cut(team, logits, vocab, needed, mass));
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Sample& op) {
  const TypedView<float> all_logits = op.logits;
  const TypedView<int32_t> slots = op.slots, positions = op.positions;
  const TypedView<int32_t> tokens = op.tokens, seen = op.seen;
  const ops::Sampling sampling = op.sampling;
  const int vocab = op.vocab;
  for_each_row(launcher, op.logits.rows, vocab, [=] WEFT_DEVICE(auto team, int64_t r) {
    float* logits = &all_logits(r, 0);
    if (seen) {  // A thread reads the same ids in every loop, so this needs no barrier.
      team.each(vocab, [&](int id) {
        if (seen(r, id) != 0) logits[id] = sampling.penalized(logits[id]);
      });
    }
    int token = 0;
    if (sampling.temperature > 0) {
      const float lowest = lowest_kept(team, logits, vocab, sampling);
      const RandomKey key = sampling.key.with(slots[r]).with(positions[r]);
      token = argmax(team, vocab, [&](int id) {
        if (logits[id] < lowest) return -INFINITY;
        return logits[id] / sampling.temperature + ops::gumbel_noise(key, id);
      });
    } else {
      token = argmax(team, vocab, [&](int id) { return logits[id]; });
    }
    if (!team.leads()) return;
    tokens[r] = token;
    if (seen) seen(r, token) = 1;
  });
}

}  // namespace weft::kernels
