// Kahneman-Tversky optimization, from replies that are each labelled as good or bad. A reply's gain
// is its log-probability less the reference model's. A good one costs 1 - sigmoid(beta * (gain -
// z)), and a bad one 1 - sigmoid(beta * (z - gain)). The baseline z is the step's mean gain on
// replies to the wrong prompts, or 0 if that is negative.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "train/agreement.h"
#include "train/logprob_loss.h"
#include "train/trainer.h"

namespace weft {
namespace {

// A side's reply, from the input that predicts its first token on.
struct SplitSide {
  std::vector<int32_t> prompt, reply, targets;
};

std::vector<SplitSide> split_sides(std::span<const MicroBatch> micros) {
  std::vector<SplitSide> sides;
  for (const MicroBatch& micro : micros) {
    const Batch& b = micro.batch;
    for (int64_t s = 0; s < b.sides(); ++s) {
      const int32_t begin = b.side_starts[s], end = b.side_starts[s + 1];
      int32_t last = begin;  // The prompt's last token.
      while (b.targets[last] == kNoTarget) ++last;
      sides.push_back({{b.tokens.begin() + begin, b.tokens.begin() + last + 1},
                       {b.tokens.begin() + last + 1, b.tokens.begin() + end},
                       {b.targets.begin() + last, b.targets.begin() + end}});
    }
  }
  return sides;
}

// The reply before this rank's first, going round the step. Nothing if no other rank has any.
std::optional<SplitSide> reply_before(const std::vector<SplitSide>& own, Communicator& dp) {
  const std::vector<std::string> lasts = all_ranks_texts(
      dp, own.empty() ? "" : Json::array({own.back().reply, own.back().targets}).dump());
  for (int back = 1; back < dp.size(); ++back) {
    const std::string& text = lasts[(dp.rank() + dp.size() - back) % dp.size()];
    if (text.empty()) continue;
    const Json last = Json::parse(text);
    return SplitSide{{}, last[0], last[1]};
  }
  return {};
}

// The mean log-probability of each of the step's replies after the next one's prompt.
double score_mismatched(std::span<MicroBatch> micros, Trainer& trainer) {
  const TrainerSettings& settings = trainer.settings();
  const Groups& groups = trainer.groups();
  const std::vector<SplitSide> sides = split_sides(micros);
  std::optional<SplitSide> other = reply_before(sides, *groups.dp);
  if (!other && sides.size() > 1) other = sides.back();

  double sums[2] = {};
  auto& [logprob, count] = sums;
  // A mismatched side may be longer than its own, so they may need more than one round.
  for (size_t next = other ? 0 : sides.size(); any_rank(*groups.dp, next < sides.size());) {
    std::vector<MicroBatch> round(settings.accum);
    for (MicroBatch& micro : round) {
      for (; next < sides.size(); ++next) {
        const SplitSide& reply = next == 0 ? *other : sides[next - 1];
        std::vector<int32_t> tokens = sides[next].prompt, targets(tokens.size() - 1, kNoTarget);
        tokens.insert(tokens.end(), reply.reply.begin(), reply.reply.end());
        targets.insert(targets.end(), reply.targets.begin(), reply.targets.end());
        const int64_t size = std::min(std::ssize(tokens), settings.row_tokens);
        if (micro.batch.size() + size > settings.capacity()) break;
        micro.batch.append_side(std::span(tokens).first(size), std::span(targets).first(size));
      }
    }
    trainer.evaluate(round);
    for (size_t m = 0; m < round.size() && groups.place.reports_losses(); ++m) {
      for (const float value : trainer.loss().logprobs(m)) logprob += value;
      count += static_cast<double>(round[m].batch.sides());
    }
  }
  groups.world.sum_on_host(sums);
  return count > 0 ? logprob / count : 0;
}

class KtoLoss : public LogprobLoss {
 public:
  using LogprobLoss::LogprobLoss;

  int64_t count(const Batch& batch) const override { return batch.sides(); }

 private:
  Totals compute(const MicroBatch& micro, std::span<const float> logprobs,
                 std::span<double> slopes) const override {
    const LossSettings& s = settings();
    const std::vector<Side> sides = sides_of(micro.batch);
    const double baseline = std::max(micro.step_mean, 0.0);
    double loss = 0, margins = 0, correct = 0, kl = 0;
    for (size_t i = 0; i < micro.reference.size(); ++i) {
      const bool is_good = micro.batch.is_desirable[i];
      const double scale = is_good ? s.beta : -s.beta;
      const double weight = is_good ? s.desirable_weight : s.undesirable_weight;
      const double margin = scale * (sides[i].sum(logprobs) - micro.reference[i] - baseline);
      loss += weight * sigmoid(-margin);
      margins += margin;
      correct += margin > 0 ? 1 : 0;
      kl += baseline;
      std::ranges::fill(sides[i].of(slopes), -weight * scale * sigmoid(margin) * sigmoid(-margin));
    }
    return {.loss = loss, .metrics = {{"margin", margins}, {"accuracy", correct}, {"kl", kl}}};
  }
};

}  // namespace

Objective kto_objective() {
  return {.name = "kto",
          .data = DataKind::kLabelled,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 1e-6, .lora = 2e-5},
          .needs_reference = true,
          .make_loss = new_loss<KtoLoss>,
          .look_ahead = score_mismatched};
}

}  // namespace weft
