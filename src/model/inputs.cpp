#include "model/inputs.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"

namespace weft {

VocabularyShard::VocabularyShard(int64_t vocab, const MeshCoordinate& place)
    : first(vocab * place.tp() / place.layout.tp),
      count(vocab * (place.tp() + 1) / place.layout.tp - first),
      padded(round_up(ceil_div(vocab, place.layout.tp), 128)) {}

Inputs::Inputs(const Step& step, const ModelConfig& config, const Batch& batch, CachePlaces places,
               std::span<const int32_t> trained_tokens)
    : starts_(batch.starts) {
  // The lists lie a fixed way apart in one buffer, so that one transfer carries them all.
  Tensor* const lists[] = {&rows,     &trained_rows, &positions,       &slots,           &selection,
                           &selected, &targets,      &selected_starts, &sequences.starts};
  const int64_t pitch = round_up(step.capacity + 1, 64);
  const Tensor device = step.fixed(DType::kI32, std::ssize(lists), pitch);
  const Tensor host = Tensor::on_host(DType::kI32, device.rows, pitch);
  for (int64_t i = 0; i < device.rows; ++i) *lists[i] = device.slice_rows(i, 1).slice_cols(0, 0);
  const auto append = [&](Tensor& list, int64_t value) {
    host.data<int32_t>()[list.data<int32_t>() - device.data<int32_t>() + list.cols++] =
        static_cast<int32_t>(value);
  };

  if (batch.size() > step.capacity)
    fail("a batch of {} tokens was planned for {}", batch.size(), step.capacity);
  sequences.host = starts_;
  if (!step.backend.holds_data()) {  // The planner makes thousands, and needs only their lengths.
    rows.cols = trained_rows.cols = positions.cols = slots.cols = selection.cols = batch.size();
    selected.cols = targets.cols = batch.supervised();
    selected_starts.cols = std::ssize(batch.side_starts);
    sequences.starts.cols = std::ssize(starts_);
    return;
  }
  const VocabularyShard shard(config.vocab, step.groups.place);
  std::unordered_map<int32_t, int32_t> trained;
  for (const int32_t id : trained_tokens) trained.emplace(id, trained.size());
  const auto trained_row = [&](int32_t id) {
    const int32_t row = id == config.untrained_row ? -1 : shard.row_of(id);
    if (row < 0 || trained.empty()) return row;
    const auto found = trained.find(id);
    return found != trained.end() ? found->second : -1;
  };
  append(selected_starts, 0);
  for (int64_t s = 0; s < batch.sequences(); ++s) {
    for (int32_t t = batch.starts[s]; t < batch.starts[s + 1]; ++t) {
      const int32_t id = batch.tokens[t];
      if (const int32_t largest = std::max(id, batch.targets[t]); largest >= config.vocab) {
        refuse(
            "token {} is past the model's vocabulary of {}. The tokenizer doesn't belong to this "
            "config.json.",
            largest, config.vocab);
      }
      append(rows, shard.row_of(id));
      append(trained_rows, trained_row(id));
      append(positions, places.positions.empty() ? t - batch.starts[s] : places.positions[t]);
      append(slots, places.slots.empty() ? 0 : places.slots[t]);
      append(selection, batch.targets[t] == kNoTarget ? -1 : selected.cols);
      if (batch.targets[t] == kNoTarget) continue;
      append(selected, t);
      append(targets, shard.row_of(batch.targets[t]));
    }
    if (std::ranges::binary_search(batch.side_starts, batch.starts[s + 1]))
      append(selected_starts, selected.cols);
  }
  for (const int32_t start : starts_) append(sequences.starts, start);
  step.backend.upload(host, device);
}

}  // namespace weft
