#include "train/memory_plan.h"

#include "backends/dry/dry.h"

namespace weft {

std::vector<MicroBatch> blank_batches(const TrainerSettings& settings, int64_t rows) {
  const int64_t length = settings.row_tokens;
  const bool pairs = settings.objective->data == DataKind::kPairs;
  MicroBatch micro;
  Batch& batch = micro.batch;
  batch.tokens.resize(rows * length);
  batch.targets.resize(rows * length);
  for (int64_t row = 0; row < rows; ++row) {
    if (pairs) batch.starts.push_back(static_cast<int32_t>(row * length + length / 2));
    batch.starts.push_back(static_cast<int32_t>((row + 1) * length));
  }
  if (pairs) batch.side_starts = batch.starts;
  micro.reference.resize(batch.sides());
  std::vector<MicroBatch> micros(settings.accum, micro);
  return micros;
}

std::vector<MicroBatch> random_batches(const TrainerSettings& settings, int64_t rows,
                                       RandomKey key) {
  std::vector<MicroBatch> micros = blank_batches(settings, rows);
  uint64_t drawn = 0;
  const auto draw = [&] { return static_cast<int32_t>(key.bits(drawn++) % settings.model.vocab); };
  for (MicroBatch& micro : micros) {
    for (int64_t t = 0; t < micro.batch.size(); ++t) {
      micro.batch.tokens[t] = draw();
      micro.batch.targets[t] = draw();
    }
  }
  return micros;
}

MemoryPlan state_memory(const Weights& weights) {
  MemoryPlan plan;
  plan.weights = weights.derived_bytes();
  for (const Bucket& b : weights.buckets()) {
    (b.homes.pins_values ? plan.host : plan.weights) +=
        (b.values ? b.values : b.value_shard).bytes();
    for (const Bucket::Member& member : b.members) plan.weights += member.held->extra_bytes();
    plan.gradients += (b.grads ? b.grads : b.grad_shard).bytes();
    int64_t& optimizer = b.homes.pins_state ? plan.host : plan.optimizer;
    for (const auto& [name, state] : b.state) optimizer += state.bytes();
    // Master weights of the values' own type are those values.
    if (b.master().dtype == b.value_shard.dtype) optimizer -= b.master().bytes();
  }
  return plan;
}

MemoryPlan plan_memory(const TrainerSettings& settings, const MeshCoordinate& place,
                       const DeviceInfo& device) {
  // The arena is laid out by capacity alone, and without a pipeline it is empty between
  // micro-batches, so a few tokens show what all would.
  TrainerSettings brief = settings;
  if (place.layout.pp == 1) brief.accum = std::min<int64_t>(settings.accum, 2);
  const bool uneven =
      settings.objective->data != DataKind::kStream || settings.row_tokens % 64 != 0;
  DryBackend dry(device, {settings.capacity(), settings.row_tokens, uneven});
  SilentCommunicator world(place.rank, place.layout.ranks());
  const Groups groups(world, place.layout);
  const std::unique_ptr<Model> model = make_model(dry, groups, brief, Arena::kUnlimited);
  std::optional<Trainer> trainer(std::in_place, *model, brief);
  brief.row_tokens = std::min<int64_t>(settings.row_tokens, 8);
  const std::vector<MicroBatch> micros = blank_batches(brief, 1);
  trainer->evaluate(micros);
  model->weights.cast_master();  // So that the step too computes what is derived from the weights.
  if (settings.learns) trainer->step(micros, 1, 0);
  // A trainer keeps sums for each micro-batch, so the whole one is measured in this one's place.
  trainer.emplace(*model, settings);
  MemoryPlan plan = state_memory(model->weights);
  plan.arena = model->arena.peak();
  plan.host = dry.peak_pinned_bytes();
  plan.workspace = dry.peak_bytes() - Arena::kUnlimited - plan.state() + dry.workspace_bytes();
  return plan;
}

}  // namespace weft
