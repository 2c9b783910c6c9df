#include "model/layers/vocabulary.h"

#include <algorithm>

#include "core/units.h"

namespace weft {
namespace {

// Enough rows that the three matmuls are bound by arithmetic, not by reading the table.
constexpr int64_t kMostRows = 8192;
constexpr int64_t kMostLogitBytes = 1280 * kMiB;

}  // namespace

Vocabulary::Vocabulary(const Builder& builder, const Weight& table,
                       std::span<const int32_t> trained_tokens, bool is_head)
    : unit_(builder.unit), shard_(table.rows, builder.place), logit_cap_(builder.config.logit_cap) {
  table_ = builder.add({.rows = shard_.padded,
                        .cols = table.cols,
                        .pieces = {{table, shard_.first, 0, shard_.count, table.cols}},
                        .stddev = builder.config.init_stddev,
                        .placement = Placement::kSplit,
                        // As ops::TargetUnits needs it.
                        .is_head = is_head && logit_cap_ == 0 && builder.place.layout.tp == 1});
  if (trained_tokens.empty()) return;
  const Weight rows{Lora::rows_name(table.name), std::ssize(trained_tokens), table.cols};
  trained_ = builder.add({.rows = rows.rows,
                          .cols = rows.cols,
                          .pieces = {Piece::all_of(rows)},
                          .placement = Placement::kPartial,
                          .is_adapter = true});
  for (int64_t i = 0; i < rows.rows; ++i) {
    const int32_t row = shard_.row_of(trained_tokens[i]);
    if (row < 0) continue;
    if (row == 0 || i == 0 || trained_tokens[i] != trained_tokens[i - 1] + 1)
      runs_.push_back({row, i, 0});
    ++runs_.back().count;
  }
}

Tensor Vocabulary::table(const Weights& weights, const Rows& rows) const {
  Tensor whole = weights.value(table_);
  for (const Run& run : runs_) {
    rows.run(ops::Copy{weights.value(trained_).slice_rows(run.in_trained, run.count),
                       whole.slice_rows(run.in_table, run.count)});
  }
  return whole;
}

Tensor Vocabulary::look_up(const Pass& pass) const {
  Tensor x = pass.tokens.matrix(table_->cols);
  pass.tokens.run(ops::GatherRows{table(pass.weights, pass.tokens), pass.inputs.rows, x});
  return x;
}

void Vocabulary::look_up_backward(const Pass& pass, const Tensor& grad) const {
  pass.tokens.run(ops::ScatterRows{grad, pass.inputs.trained_rows, pass.weights.grad(learner())});
}

void Vocabulary::logits(const Pass& pass, const Tensor& hidden, const Tensor& out) const {
  const Rows rows = pass.supervised();
  rows.run(ops::Matmul{.a = hidden, .b = table(pass.weights, rows), .out = out});
  if (logit_cap_ > 0) rows.run(ops::CapLogits{logit_cap_ / pass.temperature, out});
}

// The trained tokens' columns of the logits' gradient are gathered into `room`, for one matmul.
void Vocabulary::add_trained_gradients(const Pass& pass, const Tensor& grad_logits,
                                       const Tensor& hidden, const Tensor& room) const {
  const Rows rows = pass.supervised();
  const Tensor columns = room.slice_rows(0, hidden.rows).slice_cols(0, trained_->rows);
  rows.run(ops::Fill{room});
  for (const Run& run : runs_) {
    rows.run(ops::Copy{grad_logits.slice_cols(run.in_table, run.count),
                       columns.slice_cols(run.in_trained, run.count)});
  }
  rows.run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                       .a = columns,
                       .b = hidden,
                       .out = pass.weights.grad(trained_),
                       .accumulate = true});
}

// The gradient's factors, if it has any, go to the narrow side of each matmul.
void Vocabulary::backward(const Pass& pass, const ops::LogitLoss& loss,
                          const Tensor& trained_room) const {
  const Rows rows = pass.supervised();
  const Tensor &x = loss.hidden, &grad = loss.loss.logits;
  const auto apply_factors = [&] {
    if (loss.factors) rows.run(ops::Combine{.in = x, .weights = loss.factors, .out = x});
  };
  if (learns()) apply_factors();
  if (trained_ != nullptr) add_trained_gradients(pass, grad, x, trained_room);
  if (!table_->frozen) {
    rows.run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                         .a = grad,
                         .b = x,
                         .out = pass.weights.grad(table_),
                         .accumulate = true});
  }
  rows.run(ops::Matmul{.form = ops::MatmulForm::kAB, .a = grad, .b = loss.table, .out = x});
  apply_factors();
}

void Vocabulary::backward_in_fp8(const Pass& pass, const Rows& chunk,
                                 const ops::LogitLoss& loss) const {
  const DeviceParameter& head = pass.weights[table_];
  const auto rounded = [&](const Tensor& values, const Tensor& multipliers, Role role) {
    ops::Quantize op{values, head.rounding(chunk, role, true), multipliers};
    if (role == Role::kInput) op.to.out.values = {};  // The forward stays in bf16.
    chunk.run(op);
    return Operand{values, op.to.out};
  };
  const Tensor &x = loss.hidden, multipliers = chunk.matrix(1, DType::kF32);
  chunk.run(ops::TargetUnits{loss.loss.logits, loss.loss.targets, loss.factors, multipliers});
  const Operand grad = rounded(loss.loss.logits, multipliers, Role::kGradient);

  ops::Matmul of_table = head.weight_gradient(grad, rounded(x, loss.factors, Role::kInput));
  of_table.out = head.grad;
  of_table.accumulate = true;
  chunk.run(std::move(of_table));
  // A result in bf16 would let the matrix units keep few bits, which a sum this long can't afford.
  ops::Matmul of_hidden = head.input_gradient(chunk, grad);
  of_hidden.out = chunk.matrix(x.cols, DType::kF32);
  chunk.run(of_hidden);
  chunk.run(ops::Combine{.in = of_hidden.out, .weights = loss.factors, .out = of_hidden.out});
  chunk.run(ops::Copy{of_hidden.out, x});
}

Tensor Vocabulary::losses(const Pass& pass, const Tensor& hidden, const Tensor& weights,
                          const Criterion& criterion) const {
  const Rows rows = pass.supervised();
  Communicator& tp = *pass.groups().tp;
  // Each chunk also reads and writes the whole gradient, unless the table is frozen.
  const int64_t fitting =
      kMostLogitBytes / (table_->frozen ? 2 : 1) / (shard_.padded * size_of(rows.dtype));
  const int64_t chunks =
      ceil_div(rows.capacity, std::clamp<int64_t>(fitting / 256 * 256, 256, kMostRows));
  const int64_t chunk = std::min(rows.capacity, round_up(ceil_div(rows.capacity, chunks), 256));
  const bool is_fused = tp.size() == 1 && !criterion;
  const bool converts = is_fused && weights && pass.weights[table_].converts_operands();
  if (converts) pass.weights.prepare_head(table_);
  const Tensor logit_room = rows.fixed(rows.dtype, chunk, shard_.padded);
  const Tensor shard_room = rows.fixed(DType::kF32, tp.size() * chunk, 2);
  const Tensor factor_room = rows.fixed(DType::kF32, chunk, 1);
  const Tensor trained_room =
      trained_ != nullptr ? rows.fixed(rows.dtype, chunk, round_up(trained_->rows, 8)) : Tensor();
  const Tensor head = table(pass.weights, rows);
  Tensor result = rows.list(DType::kF32);

  for (int64_t first = 0; first < rows.count; first += chunk) {
    const int64_t count = std::min(chunk, rows.count - first);
    const Tensor x = hidden.slice_rows(first, count);
    ops::CrossEntropy loss{.vocab = shard_.count,
                           .logits = logit_room.slice_rows(0, count),
                           .targets = pass.inputs.targets.slice_cols(first, count),
                           .weights = weights ? weights.slice_cols(first, count) : Tensor(),
                           .losses = result.slice_cols(first, count),
                           .cap = logit_cap_ / pass.temperature};
    const ops::LogitLoss whole{x, head, loss,
                               is_fused ? factor_room.slice_rows(0, count) : Tensor()};
    if (is_fused) {
      rows.run(whole);
    } else {
      rows.run(whole.matmul());
      if (tp.size() > 1) {
        loss.shards = shard_room.slice_rows(0, tp.size() * count);
        const Tensor own = loss.shards.slice_rows(tp.rank() * count, count);
        rows.run(ops::ShardLoss{shard_.count, loss.logits, loss.targets, own, loss.cap});
        tp.run(comm::AllGather{own, loss.shards});
      }
      criterion ? criterion(loss, first) : rows.run(loss);
    }
    if (!weights) continue;
    if (converts) {
      backward_in_fp8(pass, rows.tile(first, chunk), whole);
    } else {
      backward(pass, whole, trained_room);
    }
  }
  return result;
}

}  // namespace weft
