#include "model/vocabulary.h"

#include <algorithm>

#include "core/units.h"

namespace weft {
namespace {

// Enough rows that the three products are bound by arithmetic, not by reading the table.
constexpr int64_t kMostRows = 8192;
constexpr int64_t kMostLogitBytes = 1280 * kMiB;

}  // namespace

Vocabulary::Vocabulary(const Builder& builder, const Weight& table,
                       std::span<const int32_t> trained_tokens)
    : unit_(builder.unit), shard_(table.rows, builder.place) {
  table_ = builder.add({.rows = shard_.padded,
                        .cols = table.cols,
                        .pieces = {{table, shard_.first, 0, shard_.count, table.cols}},
                        .stddev = builder.config.init_stddev,
                        .spread = Spread::kSplit});
  if (trained_tokens.empty()) return;
  const Weight rows{Lora::rows_name(table.name), std::ssize(trained_tokens), table.cols};
  trained_ = builder.add({.rows = rows.rows,
                          .cols = rows.cols,
                          .pieces = {{rows, 0, 0, rows.rows, rows.cols}},
                          .spread = Spread::kPartial,
                          .is_adapter = true});
  for (int64_t i = 0; i < rows.rows; ++i) {
    const int32_t row = shard_.row_of(trained_tokens[i]);
    if (row < 0) continue;
    if (row == 0 || i == 0 || trained_tokens[i] != trained_tokens[i - 1] + 1)
      runs_.push_back({row, i, 0});
    ++runs_.back().count;
  }
}

const Tensor& Vocabulary::table(const Step& step) const {
  for (const Run& run : runs_) {
    step.run(ops::Copy{trained_->value.slice_rows(run.in_trained, run.count),
                       table_->value.slice_rows(run.in_table, run.count)});
  }
  return table_->value;
}

Tensor Vocabulary::look_up(const Step& step) const {
  Tensor x = step.rows(table_->cols);
  step.run(ops::GatherRows{table(step), step.inputs->rows, x});
  return x;
}

void Vocabulary::look_up_backward(const Step& step, const Tensor& grad) const {
  const Parameter* learner = trained_ != nullptr ? trained_ : table_;
  step.run(ops::ScatterRows{grad, step.inputs->trained_rows, learner->grad});
}

Tensor Vocabulary::logits(const Step& step, const Tensor& hidden) const {
  Tensor result = step.rows(shard_.padded, DType::kF32);
  step.run(ops::Matmul{.a = hidden, .b = table(step), .out = result});
  return result;
}

// The trained tokens' columns of the logits' gradient are gathered into `room`, for one matmul.
void Vocabulary::add_trained_gradients(const Step& step, const Tensor& grad_logits,
                                       const Tensor& hidden, const Tensor& room) const {
  const Tensor columns = room.slice_rows(0, hidden.rows).slice_cols(0, trained_->rows);
  step.run(ops::Fill{room});
  for (const Run& run : runs_) {
    step.run(ops::Copy{grad_logits.slice_cols(run.in_table, run.count),
                       columns.slice_cols(run.in_trained, run.count)});
  }
  step.run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                       .a = columns,
                       .b = hidden,
                       .out = trained_->grad,
                       .accumulate = true});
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
  const Tensor trained_room =
      trained_ != nullptr ? step.fixed(step.dtype, chunk, round_up(trained_->rows, 8)) : Tensor();
  const Tensor& head = table(step);
  Tensor result = step.list(DType::kF32);

  for (int64_t first = 0; first < step.tokens; first += chunk) {
    const int64_t count = std::min(chunk, step.tokens - first);
    const Tensor x = hidden.slice_rows(first, count);
    ops::CrossEntropy loss{.vocab = shard_.count,
                           .logits = logit_room.slice_rows(0, count),
                           .targets = step.inputs->targets.slice_cols(first, count),
                           .weights = weights ? weights.slice_cols(first, count) : Tensor(),
                           .losses = result.slice_cols(first, count)};
    step.run(ops::Matmul{.a = x, .b = head, .out = loss.logits});
    if (tp.size() > 1) {
      loss.shards = shard_room.slice_rows(0, tp.size() * count);
      const Tensor own = loss.shards.slice_rows(tp.rank() * count, count);
      step.run(ops::ShardLoss{shard_.count, loss.logits, loss.targets, own});
      tp.run(comm::AllGather{own, loss.shards});
    }
    step.run(loss);
    if (!weights) continue;
    if (trained_ != nullptr) add_trained_gradients(step, loss.logits, x, trained_room);
    if (table_->grad) {
      step.run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                           .a = loss.logits,
                           .b = x,
                           .out = table_->grad,
                           .accumulate = true});
    }
    step.run(ops::Matmul{.form = ops::MatmulForm::kAB, .a = loss.logits, .b = head, .out = x});
  }
  return result;
}

}  // namespace weft
