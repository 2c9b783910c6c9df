#include "model/inputs.h"

#include <algorithm>
#include <unordered_map>

#include "core/error.h"
#include "model/config.h"

namespace weft {
namespace {

constexpr int64_t kLists = 10;

// The lists are the rows of one buffer, so that one transfer carries them all.
Inputs lists_in(const Tensor& buffer, const Batch& batch) {
  int64_t row = 0;
  const auto next = [&](int64_t size) { return buffer.slice_rows(row++, 1).slice_cols(0, size); };
  const int64_t tokens = batch.size(), supervised = batch.supervised();
  return {.rows = next(tokens),
          .trained_rows = next(tokens),
          .positions = next(tokens),
          .slots = next(tokens),
          .adapters = next(tokens),
          .angle_rows = next(tokens),
          .selection = next(tokens),
          .selected = next(supervised),
          .targets = next(supervised),
          .sequences = {next(std::ssize(batch.starts)), batch.starts}};
}

void fill_lists(const Inputs& host, const VocabularyShard& shard, const ModelConfig& config,
                const InputSource& source) {
  const Batch& batch = source.batch;
  std::unordered_map<int32_t, int32_t> trained;
  for (const int32_t id : source.trained_tokens) trained.emplace(id, trained.size());
  const auto trained_row = [&](int32_t id) {
    const int32_t row = id == config.untrained_row ? -1 : shard.row_of(id);
    if (row < 0 || trained.empty()) return row;
    const auto found = trained.find(id);
    return found != trained.end() ? found->second : -1;
  };
  const auto list = [](const Tensor& tensor) {
    return std::span(tensor.data<int32_t>(), tensor.cols);
  };

  int32_t selected = 0;
  for (int64_t s = 0; s < batch.sequences(); ++s) {
    const auto position = [&](int32_t t) {
      return source.positions.empty() ? t - batch.starts[s] : source.positions[t];
    };
    const int64_t length =
        source.lengths.empty() ? batch.starts[s + 1] - batch.starts[s] : source.lengths[s];
    for (int32_t t = batch.starts[s]; t < batch.starts[s + 1]; ++t) {
      const int32_t id = batch.tokens[t], target = batch.targets[t];
      if (std::max(id, target) >= config.vocab) {
        refuse(
            "token {} is past the model's vocabulary of {}. The tokenizer doesn't belong to this "
            "config.json.",
            std::max(id, target), config.vocab);
      }
      list(host.rows)[t] = shard.row_of(id);
      list(host.trained_rows)[t] = trained_row(id);
      list(host.positions)[t] = position(t);
      list(host.angle_rows)[t] = static_cast<int32_t>(config.first_angle_row(length)) + position(t);
      list(host.slots)[t] = source.slots.empty() ? 0 : source.slots[t];
      list(host.adapters)[t] = source.adapters.empty() ? 0 : source.adapters[t];
      list(host.selection)[t] = target == kNoTarget ? -1 : selected;
      if (target == kNoTarget) continue;
      list(host.selected)[selected] = t;
      list(host.targets)[selected++] = shard.row_of(target);
    }
  }
  std::ranges::copy(batch.starts, list(host.sequences.starts).begin());
}

}  // namespace

VocabularyShard::VocabularyShard(int64_t vocab, const MeshCoordinate& place)
    : first(vocab * place.tp() / place.layout.tp),
      count(vocab * (place.tp() + 1) / place.layout.tp - first),
      padded(round_up(ceil_div(vocab, place.layout.tp), 128)) {}

Inputs upload_inputs(const Rows& tokens, const MeshCoordinate& place, const ModelConfig& config,
                     const InputSource& source) {
  if (source.batch.size() > tokens.capacity)
    fail("a batch of {} tokens was planned for {}", source.batch.size(), tokens.capacity);
  const auto pitch_for = [](int64_t count) { return round_up(count + 1, 64); };
  const Tensor room = tokens.fixed(DType::kI32, kLists, pitch_for(tokens.capacity));
  const Tensor device =
      Tensor::over(room.memory, DType::kI32, kLists, pitch_for(source.batch.size()));
  if (tokens.backend->holds_data()) {  // The planner makes thousands, and needs only their lengths.
    const Tensor host = Tensor::on_host(DType::kI32, device.rows, device.cols);
    fill_lists(lists_in(host, source.batch), {config.vocab, place}, config, source);
    tokens.backend->upload(host, device);
  }
  return lists_in(device, source.batch);
}

}  // namespace weft
