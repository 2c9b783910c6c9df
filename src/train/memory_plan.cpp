#include "train/memory_plan.h"

#include <fmt/format.h>

#include "backends/dry/dry.h"
#include "core/error.h"
#include "core/units.h"

namespace weft {
namespace {

struct Alternative {
  std::string options;
  TrainerSettings settings;
  MeshCoordinate place;
};

// Each list goes from the mildest change to the harshest.
std::vector<std::vector<Alternative>> alternatives(const TrainerSettings& given,
                                                   const MeshCoordinate& place) {
  const auto smaller_batches = [&](const Alternative& base) {
    std::vector<Alternative> list;
    for (int64_t parts = 2; parts <= std::min(given.batch, kMostMicroBatches / given.accum);
         ++parts) {
      if (given.batch % parts != 0) continue;
      Alternative next = base;
      next.settings.batch /= parts;
      next.settings.accum *= parts;
      next.options += fmt::format(" --batch {}", next.settings.batch);
      if (given.learns) next.options += fmt::format(" --accum {}", next.settings.accum);
      list.push_back(std::move(next));
    }
    return list;
  };
  const Alternative same{"", given, place};
  std::vector<std::vector<Alternative>> lists = {smaller_batches(same)};
  if (!given.learns) return lists;
  Alternative selective{" --recompute selective", given, place};
  selective.settings.recompute = Recompute::kSelective;
  Alternative full{" --recompute full", given, place};
  full.settings.recompute = Recompute::kFull;
  lists.push_back({selective, full});

  std::vector<Alternative> stronger = {full};
  if (place.layout.dp > 1 && place.layout.zero < 3) {
    stronger.push_back(full);
    stronger.back().place.layout.zero = 3;
    stronger.back().options += " --layout " + stronger.back().place.layout.text();
  }
  if (given.lora.rank == 0) {
    stronger.push_back(stronger.back());
    stronger.back().settings.lora = {.rank = 16, .alpha = 32};
    stronger.back().options += " --lora 16";
  }
  if (!given.model.quantization.packing && !is_fp8(given.dtype)) {
    stronger.push_back(stronger.back());
    stronger.back().settings.model.quantization = {kNf4Packing};
    stronger.back().options += " --quantize nf4";
  }
  for (const Alternative& base : stronger) {
    lists.push_back(smaller_batches(base));
    lists.back().insert(lists.back().begin(), base);
  }
  return lists;
}

// These cut the longest examples.
std::vector<Alternative> shorter_rows(const TrainerSettings& given, const MeshCoordinate& place) {
  std::vector<Alternative> list;
  for (uint64_t seq = std::bit_ceil<uint64_t>(given.seq()) / 2; seq >= 256; seq /= 2) {
    list.push_back({fmt::format(" --seq {}", seq), given, place});
    list.back().settings.row_tokens = static_cast<int64_t>(seq) * given.sequences_in_row();
  }
  return list;
}

}  // namespace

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
    plan.weights += (b.values ? b.values : b.value_shard).bytes();
    for (const Bucket::Member& member : b.members) plan.weights += member.held->extra_bytes();
    plan.gradients += (b.grads ? b.grads : b.grad_shard).bytes();
    for (const auto& [name, state] : b.state) plan.optimizer += state.bytes();
    // Master weights of the values' own type are those values.
    if (b.master().dtype == b.value_shard.dtype) plan.optimizer -= b.master().bytes();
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
  plan.workspace = dry.peak_bytes() - Arena::kUnlimited - plan.state() + dry.workspace_bytes();
  return plan;
}

MemoryPlan require_memory(const TrainerSettings& settings, const MeshCoordinate& place,
                          const DeviceInfo& device) {
  if (settings.capacity() > kMostMicroBatchTokens) {
    refuse(
        "--batch × --seq is {} tokens, more memory than any device has. Lower --batch, and raise "
        "--accum.",
        settings.capacity());
  }
  const MemoryPlan plan = plan_memory(settings, place, device);
  if (plan.total() <= device.memory) return plan;

  std::vector<std::string> fixes;
  const auto add_first_that_fits = [&](const std::vector<Alternative>& list) {
    for (const Alternative& other : list) {
      const int64_t bytes = plan_memory(other.settings, other.place, device).total();
      if (bytes > device.memory) continue;
      return fixes.push_back(fmt::format("{} ({:.1f})", other.options, in_gib(bytes)));
    }
  };
  const std::vector<std::vector<Alternative>> lists = alternatives(settings, place);
  const size_t mild = std::min<size_t>(lists.size(), 2);  // These leave the results unchanged.
  for (size_t i = 0; i < mild; ++i) add_first_that_fits(lists[i]);
  if (fixes.empty()) {
    for (size_t i = mild; i < lists.size() && fixes.empty(); ++i) add_first_that_fits(lists[i]);
    add_first_that_fits(shorter_rows(settings, place));
  }
  refuse("this job needs {:.1f} GiB and {} has {:.1f}. {}", in_gib(plan.total()), device.name,
         in_gib(device.memory),
         fixes.empty()
             ? fmt::format("Its weights and their state alone take {:.1f}: use a smaller --seq or "
                           "model, or more devices with --layout zero=3.",
                           in_gib(plan.state()))
             : fmt::format("It fits with{}.", fmt::join(fixes, " or")));
}

}  // namespace weft
