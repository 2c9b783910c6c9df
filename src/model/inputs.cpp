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

std::vector<int64_t> supervised_starts(const Batch& batch, int ranks) {
  std::vector<int64_t> starts = {0};
  for (int rank = 0; rank < ranks; ++rank) {
    const TokenShare share(batch.size(), rank, ranks);
    const auto targets = std::span(batch.targets).subspan(share.first, share.count);
    starts.push_back(starts.back() + share.count - std::ranges::count(targets, kNoTarget));
  }
  return starts;
}

// The lists of the whole batch, cut down to one context-parallel rank's.
Inputs share_of(Inputs lists, const Batch& batch, const MeshCoordinate& place) {
  const TokenShare share(batch.size(), place.cp(), place.layout.cp);
  lists.all_positions = lists.positions;
  for (Tensor* list : {&lists.rows, &lists.trained_rows, &lists.positions, &lists.slots,
                       &lists.adapters, &lists.angle_rows, &lists.selection})
    *list = list->slice_cols(share.first, share.count);
  lists.supervised_starts = supervised_starts(batch, place.layout.cp);
  const int64_t first = lists.supervised_starts[place.cp()];
  for (Tensor* list : {&lists.selected, &lists.targets})
    *list = list->slice_cols(first, lists.supervised_starts[place.cp() + 1] - first);
  return lists;
}

// `selection` and `selected` count from the start of each rank's share.
void fill_lists(const Inputs& host, const MeshCoordinate& place, const ModelConfig& config,
                const InputSource& source) {
  const VocabularyShard shard(config.vocab, place);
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

  const auto share_size = static_cast<int32_t>(TokenShare(batch.size(), 0, place.layout.cp).count);
  int32_t selected = 0, before_share = 0;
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
      if (t % share_size == 0) before_share = selected;
      list(host.selection)[t] = target == kNoTarget ? -1 : selected - before_share;
      if (target == kNoTarget) continue;
      list(host.selected)[selected] = t % share_size;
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

TokenShare::TokenShare(int64_t tokens, int rank, int ranks)
    : first(std::min(tokens, rank * ceil_div(tokens, ranks))),
      count(std::min(tokens - first, ceil_div(tokens, ranks))) {}

Inputs upload_inputs(const Rows& tokens, const MeshCoordinate& place, const ModelConfig& config,
                     const InputSource& source) {
  const int64_t capacity = tokens.capacity * place.layout.cp;
  if (source.batch.size() > capacity)
    fail("a batch of {} tokens was planned for {}", source.batch.size(), capacity);
  const auto pitch_for = [](int64_t count) { return round_up(count + 1, 64); };
  const Tensor room = tokens.fixed(DType::kI32, kLists, pitch_for(capacity));
  const Tensor device =
      Tensor::over(room.memory, DType::kI32, kLists, pitch_for(source.batch.size()));
  if (tokens.backend->holds_data()) {  // The planner makes thousands, and needs only their lengths.
    const Tensor host = Tensor::on_host(DType::kI32, device.rows, device.cols);
    fill_lists(lists_in(host, source.batch), place, config, source);
    tokens.backend->upload(host, device);
  }
  return share_of(lists_in(device, source.batch), source.batch, place);
}

}  // namespace weft
