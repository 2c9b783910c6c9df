#include "train/feed.h"

#include "core/log.h"
#include "train/agreement.h"
#include "train/logprob_loss.h"

namespace weft {

Feed::Feed(const Dataset& data, Trainer& trainer, uint64_t seed, bool shuffle)
    : data_(data), trainer_(trainer), sampler_(data.rows(), seed, shuffle) {}

int64_t Feed::rows_per_step() const {
  const TrainerSettings& s = trainer_.settings();
  return std::min(data_.rows(), trainer_.groups().place.layout.dp * s.accum * s.batch);
}

void Feed::for_own_rows(int64_t position, int64_t end,
                        const std::function<void(int64_t, int64_t)>& visit) const {
  const TrainerSettings& s = trainer_.settings();
  end = std::min(end, position + rows_per_step());
  const int64_t first = position + trainer_.groups().place.dp() * s.accum * s.batch;
  for (int64_t i = 0; i < s.accum * s.batch && first + i < end; ++i)
    visit(i / s.batch, sampler_.row_at(first + i));
}

std::vector<MicroBatch> Feed::rows_at(int64_t position, int64_t end) const {
  std::vector<MicroBatch> micros(trainer_.settings().accum);
  for_own_rows(position, end, [&](int64_t m, int64_t row) {
    data_.append_row(row, micros[m].batch);
    if (const auto found = reference_.find(row); found != reference_.end()) {
      micros[m].reference.insert(micros[m].reference.end(), found->second.begin(),
                                 found->second.end());
    }
  });
  return micros;
}

std::vector<MicroBatch> Feed::step_at(int64_t position, int64_t end) const {
  std::vector<MicroBatch> micros = rows_at(position, end);
  const auto look_ahead = trainer_.settings().objective->look_ahead;
  if (look_ahead == nullptr) return micros;
  const auto reference = reference_means_.find(position);
  const double mean =
      look_ahead(micros, trainer_) - (reference != reference_means_.end() ? reference->second : 0);
  for (MicroBatch& micro : micros) micro.step_mean = mean;
  return micros;
}

Totals Feed::evaluate(int64_t begin, int64_t end) const {
  Totals totals;
  ProgressLine progress;
  for (int64_t position = begin; position < end; position += rows_per_step()) {
    totals += trainer_.evaluate(step_at(position, end));
    if (!trainer_.settings().learns) {
      progress.update(fmt::format("{}% evaluated, loss {:.4f}",
                                  100 * std::min(end, position + rows_per_step()) / end,
                                  totals.mean_loss()));
    }
  }
  return totals;
}

// Rows are batched as training will batch them, so the first step's margins are exactly 0.
void Feed::score_reference(int64_t begin, int64_t end) {
  if (!trainer_.settings().objective->needs_reference) return;
  ProgressLine progress;
  for (int64_t position = begin; position < end; position += rows_per_step()) {
    std::vector<MicroBatch> micros = rows_at(position, end);
    if (const auto look_ahead = trainer_.settings().objective->look_ahead)
      reference_means_[position] = look_ahead(micros, trainer_);
    bool unscored = false;
    for_own_rows(position, end,
                 [&](int64_t, int64_t row) { unscored |= !reference_.contains(row); });
    if (!any_rank(*trainer_.groups().dp, unscored)) continue;
    for (MicroBatch& micro : micros) micro.reference.clear();
    trainer_.evaluate(micros);
    std::vector<std::deque<double>> sums(micros.size());
    for (size_t m = 0; m < micros.size(); ++m) {
      const std::span<const float> logprobs = trainer_.loss().logprobs(m);
      for (const Side& side : sides_of(micros[m].batch))
        sums[m].push_back(logprobs.empty() ? 0 : side.sum(logprobs));
    }
    for_own_rows(position, end, [&](int64_t m, int64_t row) {
      Batch alone;
      data_.append_row(row, alone);
      const auto last = sums[m].begin() + alone.sides();
      reference_.try_emplace(row, sums[m].begin(), last);
      sums[m].erase(sums[m].begin(), last);
    });
    progress.update(fmt::format("scoring with the reference model: {} rows", reference_.size()));
  }
}

}  // namespace weft
