#include "backends/sycl/launch.h"

namespace weft::portable {
namespace {

// A negative target has the logit 0.
WEFT_SCALAR ops::LossTerms loss_terms(WorkGroup team, const View& logits, int64_t row,
                                      int64_t vocab, int32_t target) {
  const float target_logit = target >= 0 ? logits(row, target) : 0;
  const float peak = team.largest(vocab, [&](int64_t id) { return logits(row, id); });
  const float total =
      team.sum(vocab, [&](int64_t id) { return sycl::exp(logits(row, id) - peak); });
  return {peak + sycl::log(total), target_logit};
}

// The highest rank such that the logits of that rank or more weigh `needed`, found bit by bit.
template <class Weight>
WEFT_SCALAR uint32_t highest_rank_with(WorkGroup team, const float* logits, int64_t vocab,
                                       float needed, const Weight& weight) {
  uint32_t rank = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const float found = team.sum(
        vocab, [&](int64_t id) { return rank_of(logits[id]) >= (rank | bit) ? weight(id) : 0; });
    if (found >= needed) rank |= bit;
  }
  return rank;
}

WEFT_SCALAR uint32_t lowest_rank_kept(WorkGroup team, const float* logits, int64_t vocab,
                                      const ops::Sampling& sampling) {
  uint32_t lowest = 0;
  if (sampling.top_k > 0 && sampling.top_k < vocab) {
    lowest = highest_rank_with(team, logits, vocab, static_cast<float>(sampling.top_k),
                               [](int64_t) { return 1.0F; });
  }
  if (sampling.top_p >= 1) return lowest;
  const float peak = team.largest(vocab, [&](int64_t id) { return logits[id]; });
  const auto mass = [&](int64_t id) {
    return rank_of(logits[id]) >= lowest ? sycl::exp((logits[id] - peak) / sampling.temperature)
                                         : 0;
  };
  // The likeliest token, of mass 1, is always kept.
  const float needed = sycl::fmax(1.0F, sampling.top_p * team.sum(vocab, mass));
  return sycl::max(lowest, highest_rank_with(team, logits, vocab, needed, mass));
}

}  // namespace

void execute(Device& device, const ops::ShardLoss& op) {
  const View logits = op.logits;
  const int32_t* targets = integers(op.targets);
  float* stats = floats(op.stats);
  for_each_long_row(device, op.logits.rows, [=, vocab = op.vocab](WorkGroup team, int64_t r) {
    const ops::LossTerms terms = loss_terms(team, logits, r, vocab, targets[r]);
    if (!team.leads()) return;
    stats[2 * r] = terms.logsumexp;
    stats[2 * r + 1] = terms.target_logit;
  });
}

void execute(Device& device, const ops::CrossEntropy& op) {
  const View logits = op.logits;
  const int32_t* targets = integers(op.targets);
  const float *weights = floats(op.weights), *shards = floats(op.shards);
  float* losses = floats(op.losses);
  const int64_t rows = op.logits.rows, padded = op.logits.cols, vocab = op.vocab,
                shard_rows = op.shards.rows;
  for_each_long_row(device, rows, [=](WorkGroup team, int64_t r) {
    const int32_t target = targets[r];
    const ops::LossTerms terms = shards != nullptr ? ops::join_shards(shards, shard_rows, rows, r)
                                                   : loss_terms(team, logits, r, vocab, target);
    if (team.leads()) losses[r] = terms.logsumexp - terms.target_logit;
    if (weights == nullptr) return;
    const float weight = weights[r];
    sycl::group_barrier(team.group);
    team.each(padded, [&](int64_t id) {
      const float grad = sycl::exp(logits(r, id) - terms.logsumexp) - (id == target ? 1.0F : 0.0F);
      logits.put(r, id, id < vocab ? grad * weight : 0);
    });
  });
}

void execute(Device& device, const ops::Preference& op) {
  const float *losses = floats(op.losses), *reference = floats(op.reference);
  const int32_t* starts = integers(op.starts);
  float *totals = floats(op.totals), *weights = floats(op.weights);
  for_each_element(device, 1, op.totals.cols / 2,
                   [=, beta = op.beta, scale = op.scale](int64_t, int64_t pair) {
                     ops::score_pair(pair, beta, scale, losses, starts, reference, totals, weights);
                   });
}

void execute(Device& device, const ops::Sample& op) {
  float* all_logits = floats(op.logits);
  const int32_t *slots = integers(op.slots), *positions = integers(op.positions);
  int32_t *tokens = integers(op.tokens), *seen = integers(op.seen);
  const int64_t vocab = op.vocab, padded = op.logits.cols;
  for_each_long_row(device, op.logits.rows, [=, sampling = op.sampling](WorkGroup team, int64_t r) {
    float* logits = all_logits + r * padded;
    if (seen != nullptr) {
      team.each(vocab, [&](int64_t id) {
        if (seen[r * vocab + id] != 0) logits[id] = sampling.penalized(logits[id]);
      });
      sycl::group_barrier(team.group);
    }
    const bool greedy = sampling.temperature <= 0;
    const uint32_t lowest = greedy ? 0 : lowest_rank_kept(team, logits, vocab, sampling);
    const RandomKey key = sampling.key.with(slots[r]).with(positions[r]);
    const uint64_t best =
        team.reduce(vocab, uint64_t{0}, sycl::maximum<uint64_t>(), [&](int64_t id) {
          if (greedy) return rank_with_index(logits[id], id);
          if (rank_of(logits[id]) < lowest) return rank_with_index(-INFINITY, id);
          return rank_with_index(logits[id] / sampling.temperature + ops::gumbel_noise(key, id),
                                 id);
        });
    if (!team.leads()) return;
    tokens[r] = index_in(best);
    if (seen != nullptr) seen[r * vocab + tokens[r]] = 1;
  });
}

void execute(Device& device, const ops::AdamW& op) {
  float *master = floats(op.master), *grad = floats(op.grad), *mean = floats(op.mean),
        *variance = floats(op.variance);
  const View rounded = op.compute_weights;
  for_each_element(device, 1, op.master.cols, [=, rule = op.rule](int64_t, int64_t i) {
    rule.apply(grad[i], master[i], mean[i], variance[i]);
    grad[i] = 0;
    if (rounded) rounded.put(0, i, master[i]);
  });
}

}  // namespace weft::portable
