#include "model/vocabulary.h"

#include <algorithm>

#include "core/units.h"

namespace weft {
namespace {

// Enough rows that the three products are bound by arithmetic, not by reading the table.
constexpr int64_t kMostRows = 8192;
constexpr int64_t kMostLogitBytes = 1280 * kMiB;

}  // namespace

Vocabulary::Vocabulary(const Builder& builder, const std::string& name)
    : unit_(builder.unit), shard_(builder.config.vocab, builder.place) {
  const ModelConfig& c = builder.config;
  table_ = builder.add(
      {.rows = shard_.padded,
       .cols = c.width,
       .pieces = {{{name + ".weight", c.vocab, c.width}, shard_.first, 0, shard_.count, c.width}},
       .stddev = c.init_stddev,
       .spread = Spread::kSplit});
}

Tensor Vocabulary::look_up(const Step& step) const {
  Tensor x = step.rows(table_->cols);
  step.run(ops::GatherRows{table_->value, step.inputs->rows, x});
  return x;
}

void Vocabulary::look_up_backward(const Step& step, const Tensor& grad) const {
  if (table_->grad) step.run(ops::ScatterRows{grad, step.inputs->trained_rows, table_->grad});
}

Tensor Vocabulary::logits(const Step& step, const Tensor& hidden) const {
  Tensor result = step.rows(shard_.padded, DType::kF32);
  step.run(ops::Matmul{.a = hidden, .b = table_->value, .out = result});
  return result;
}

Tensor Vocabulary::losses(const Step& step, const Tensor& hidden, const Tensor& weights) const {
  Communicator& tp = *step.groups.tp;
  // Each chunk also reads and writes the whole gradient, unless the table is frozen.
  const int64_t fitting =
      kMostLogitBytes / (table_->frozen ? 2 : 1) / (shard_.padded * size_of(step.dtype));
  const int64_t chunks =
      ceil_div(step.capacity, std::clamp<int64_t>(fitting / 256 * 256, 256, kMostRows));
  const int64_t chunk = std::min(step.capacity, round_up(ceil_div(step.capacity, chunks), 256));
  const Tensor logit_room = step.fixed(step.dtype, chunk, shard_.padded);
  const Tensor shard_room = step.fixed(DType::kF32, tp.size() * chunk, 2);
  Tensor result = step.list(DType::kF32);

  for (int64_t first = 0; first < step.tokens; first += chunk) {
    const int64_t count = std::min(chunk, step.tokens - first);
    const Tensor x = hidden.slice_rows(first, count);
    ops::CrossEntropy loss{.vocab = shard_.count,
                           .logits = logit_room.slice_rows(0, count),
                           .targets = step.inputs->targets.slice_cols(first, count),
                           .weights = weights ? weights.slice_cols(first, count) : Tensor(),
                           .losses = result.slice_cols(first, count)};
    step.run(ops::Matmul{.a = x, .b = table_->value, .out = loss.logits});
    if (tp.size() > 1) {
      loss.shards = shard_room.slice_rows(0, tp.size() * count);
      const Tensor own = loss.shards.slice_rows(tp.rank() * count, count);
      step.run(ops::ShardLoss{shard_.count, loss.logits, loss.targets, own});
      tp.run(comm::AllGather{own, loss.shards});
    }
    step.run(loss);
    if (!weights) continue;
    if (table_->grad) {
      step.run(ops::Matmul{.form = ops::Product::kAtB,
                           .a = loss.logits,
                           .b = x,
                           .out = table_->grad,
                           .accumulate = true});
    }
    step.run(
        ops::Matmul{.form = ops::Product::kAB, .a = loss.logits, .b = table_->value, .out = x});
  }
  return result;
}

}  // namespace weft
