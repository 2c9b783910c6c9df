#include "infer/runner.h"

#include <bit>

namespace weft::infer {
namespace {

// A step's lists, as InputSource has them.
struct StepLists {
  void add_token(int32_t id, int64_t position, bool is_sampled, int32_t slot, int32_t adapter) {
    batch.tokens.push_back(id);
    batch.targets.push_back(is_sampled ? 0 : kNoTarget);
    positions.push_back(static_cast<int32_t>(position));
    slots.push_back(slot);
    adapters.push_back(adapter);
  }
  void end_sequence(int64_t length) {
    batch.starts.push_back(static_cast<int32_t>(batch.size()));
    lengths.push_back(static_cast<int32_t>(length));
  }
  InputSource source() const { return {batch, {}, positions, slots, adapters, lengths}; }

  Batch batch;
  Tokens positions, slots, adapters, lengths;
};

}  // namespace

Runner::Runner(Model& model, PagedCache& cache, const EngineSettings& settings, Tensor logits)
    : model_(model),
      cache_(cache),
      settings_(settings),
      logits_(std::move(logits)),
      rope_tables_(
          model.decoder.rope_tables(model.weights.backend(), settings.context, &model.arena)) {}

// Few sizes mean few records, and a row or two more cost next to nothing.
int64_t Runner::padded(int64_t batch) const {
  if (!model_.weights.backend().info().replays) return batch;
  const auto size =
      batch < 8 ? static_cast<int64_t>(std::bit_ceil<uint64_t>(batch)) : round_up(batch, 8);
  return std::min(size, settings_.sequences);
}

void Runner::run(std::span<Sequence* const> sequences) {
  StepLists lists;
  for (const Sequence* s : sequences) {
    const int32_t slot = s->state ? *s->state : PagePool::kScratch;
    for (int64_t p = s->computed; p < s->computed + s->chunk; ++p)
      lists.add_token(s->tokens[p], p, p >= s->first_sampled(), slot, s->adapter);
    lists.end_sequence(std::ssize(s->tokens));
  }
  const int64_t count = std::ssize(sequences);
  const bool only_decodes = lists.batch.size() == count && lists.batch.supervised() == count;
  const int64_t padding = only_decodes ? padded(count) - count : 0;
  for (int64_t i = 0; i < padding; ++i) {
    lists.add_token(0, 0, true, PagePool::kScratch, Request::kNoAdapter);
    lists.end_sequence(1);
  }

  // The arena is laid out by the capacity alone, so a replay finds its inputs where they were.
  const Rows tokens = model_.weights.token_rows(
      lists.batch.size(), only_decodes ? settings_.sequences : settings_.step_tokens);
  Step step{
      tokens, upload_inputs(tokens, {}, model_.decoder.config(), lists.source()),
      cache_.prepare(std::vector<const Context*>(sequences.begin(), sequences.end()), padding)};
  step.cache.positions = lists.positions;
  if (!only_decodes) return forward(step);
  step_ = &step;
  std::function<void()>& decode = decoders_[tokens.count];
  if (!decode) decode = tokens.backend->repeatable([this] { forward(*step_); });
  decode();
  step_ = nullptr;
}

void Runner::forward(const Step& step) const {
  Pass pass{step.tokens, model_.weights, step.inputs, rope_tables_, &step.cache};
  const Tensor hidden = model_.decoder.forward(pass, 0, {})[0];
  model_.decoder.logits(pass, hidden, logits_.slice_rows(0, hidden.rows));
}

}  // namespace weft::infer
