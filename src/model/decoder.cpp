#include "model/decoder.h"

#include <fmt/core.h>

#include "model/layers/norm.h"
#include "model/pipeline_stages.h"
#include "model/tape/arithmetic.h"
#include "model/tape/recompute.h"
#include "model/tape/shapes.h"
#include "model/tape/side_values.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

// The units whose turn comes just before and after one, so that it can prefetch the next.
struct Adjacent {
  const Unit* before = nullptr;
  const Unit* after = nullptr;
};

// Calls `function` with the unit open, and has it open again for the function's backward.
template <class Function>
Var with_unit(Pass& pass, const Unit& unit, Adjacent adjacent, const Function& function) {
  const auto open = [&pass, &unit](const Unit* next, bool with_gradients) {
    pass.weights.open(unit, with_gradients);
    if (next != nullptr) pass.weights.prefetch(*next);
  };
  open(adjacent.after, false);
  pass.tape.record(Saves::kNothing,
                   [&pass, &unit] { pass.weights.close(unit, true, pass.is_last_micro_batch); });
  Var result = function();
  pass.tape.record(Saves::kNothing, [open, before = adjacent.before] { open(before, true); });
  pass.weights.close(unit, false);
  return result;
}

// Calls `function`, and records nothing of it unless it `learns`.
template <class Function>
Var recorded_if(bool learns, Pass& pass, const Function& function) {
  Tape none;
  return learns ? function() : pass.on_tape(none, function);
}

// Adds each token's row of `table` to x, in place. Of the ranks' partial sums, one has it.
Var add_positions(const Var& x, const Parameter* table) {
  const Pass& pass = x.pass();
  if (pass.groups().place.tp() == 0)
    pass.tokens.run(
        ops::GatherRows{pass.weights.value(table), pass.inputs.positions, x.value(), true});
  x.on_backward(Saves::kNothing, [&pass, table, to_x = x.gradient()](Gradient grad) {
    pass.tokens.run(ops::ScatterRows{grad.values, pass.inputs.positions, pass.weights.grad(table)});
    to_x->add(std::move(grad));
  });
  return x;
}

// [tokens, width] -> [supervised tokens, width]
Var select_supervised(const Var& x) {
  Pass& pass = x.pass();
  Var y(pass, pass.supervised(), pass.supervised().matrix(x.cols()));
  y.rows().run(ops::GatherRows{x.value(), pass.inputs.selected, y.value()});
  y.on_backward(Saves::kValues, [&pass, to_x = x.gradient()](const Gradient& grad) {
    Tensor all = to_x->room();
    pass.tokens.run(grad.values.rows > 0
                        ? ops::Op(ops::GatherRows{grad.values, pass.inputs.selection, all})
                        : ops::Op(ops::Fill{all}));
    to_x->add({std::move(all)});
  });
  return y;
}

}  // namespace

Builder Decoder::new_unit(std::string prefix, int64_t layer) {
  return {config_,           lora_, place_, trainable_, units_.emplace_back(), description_,
          std::move(prefix), layer};
}

Decoder::Decoder(ModelConfig config, Lora lora, const MeshCoordinate& place, bool trainable)
    : config_(std::move(config)), lora_(std::move(lora)), place_(place), trainable_(trainable) {
  const ModelNames& names = config_.names;
  const bool holds_head = place.holds_chunk(place.layout.chunks() - 1);
  const auto new_table = [&](const Weight& table, std::span<const int32_t> trained, Unit::Tie tie,
                             bool is_head) {
    const Builder builder = new_unit("");
    if (config_.tied && place.layout.pp > 1) builder.unit.tie = tie;
    return std::make_shared<Vocabulary>(builder, table, trained, is_head);
  };
  if (place.holds_chunk(0)) {
    embedding_ = new_table(config_.embedding(), lora_.embedding_tokens, Unit::Tie::kOriginal,
                           config_.tied && holds_head);
  }
  if (place.holds_chunk(0) && config_.learned_positions()) {
    const Builder builder = new_unit("");
    const Weight table{names.body + names.positions + ".weight", config_.position_rows,
                       config_.width};
    positions_unit_ = &builder.unit;
    positions_ =
        builder.add({table.rows, table.cols, {Piece::all_of(table)}, 0, config_.init_stddev});
  }
  if (place.holds_chunk(0) && config_.prologue) {
    prologue_ = config_.prologue->build(new_unit(names.body));
    prologue_unit_ = &units_.back();
  }
  const std::vector<int64_t> bounds = chunk_bounds(config_, place.layout);
  for (const int64_t bound : bounds) sides_before_.push_back(config_.sides_reaching(bound));
  for (int chunk = place.pp(); chunk < place.layout.chunks(); chunk += place.layout.pp) {
    for (int64_t i = bounds[chunk]; i < bounds[chunk + 1]; ++i) {
      const Builder builder = new_unit(fmt::format("{}{}.{}.", names.body, names.blocks, i), i);
      chunks_[chunk].push_back(
          {fmt::format("layers.{}", i), &builder.unit, config_.layers[i].build(builder)});
    }
  }
  if (!holds_head) return;
  final_norm_ = Norm(new_unit(names.body), names.final_norm, config_.final_norm);
  final_unit_ = &units_.back();
  head_ = config_.tied && embedding_
              ? embedding_
              : new_table(config_.head(), config_.tied ? lora_.embedding_tokens : lora_.head_tokens,
                          Unit::Tie::kCopy, true);
}

std::vector<Tensor> Decoder::rope_tables(Backend& backend, int64_t positions, Arena* arena) const {
  std::vector<Tensor> tables;
  for (const RopeConfig& rope : description_.ropes) {
    const int64_t rows = rope.table_rows(positions), cols = rope.rotated_features();
    const int64_t bytes = rows * cols * size_of(DType::kF32);
    tables.push_back(Tensor::over(arena != nullptr ? arena->take(bytes) : backend.allocate(bytes),
                                  DType::kF32, rows, cols));
    if (backend.holds_data()) backend.upload(rope_angles(rope, positions), tables.back());
  }
  return tables;
}

Var Decoder::embed(Pass& pass) const {
  const TapeScope scope(pass, "embedding");
  Var x = with_unit(pass, embedding_->unit(), {}, [&] {
    Var rows(pass, pass.tokens, embedding_->look_up(pass));
    rows.on_backward(Saves::kValues, [this, &pass](const Gradient& grad) {
      embedding_->look_up_backward(pass, grad.values);
    });
    return rows;
  });
  if (positions_ != nullptr) {
    recorded_if(!positions_->frozen, pass, [&] {
      return with_unit(pass, *positions_unit_, {}, [&] { return add_positions(x, positions_); });
    });
  }
  x = sum_over_ranks(x);
  // Transformers rounds the scale to the weights' type.
  const float scale = config_.embedding_scale;
  return scaled(x, pass.tokens.dtype == DType::kBF16 ? static_cast<float>(BFloat16(scale)) : scale);
}

Decoder::Carried Decoder::room_before(int chunk, const Rows& tokens) const {
  Carried room = {stream_rows(tokens, place_).matrix(config_.width)};
  for (const SideValue& side : sides_before_[chunk]) {
    room.push_back(rows_of(side, tokens, place_)
                       .matrix(side.is_split ? side.width / place_.layout.tp : side.width));
  }
  return room;
}

// Returns the stream at the chunk's start, and puts the side values that reach it into the pass.
Var Decoder::enter(Pass& pass, int chunk, Carried in) const {
  if (chunk == 0) {
    Var x = recorded_if(embedding_->learns(), pass, [&] { return embed(pass); });
    if (!prologue_) return x;
    return with_unit(pass, *prologue_unit_, {}, [&] { return prologue_(x); });
  }
  Var x(pass, stream_rows(pass.tokens, place_), in[0]);
  pass.input = {x.gradient()};
  for (const SideValue& side : sides_before_[chunk]) {
    const Var value(pass, rows_of(side, pass.tokens, place_), in[pass.input.size()]);
    pass.sides[side.name] = {value.value(), value.gradient()};
    pass.input.push_back(value.gradient());
  }
  return x;
}

Decoder::Carried Decoder::forward(Pass& pass, int chunk, Carried in) const {
  const Scope scope(*pass.tokens.backend, "forward");
  Var x = enter(pass, chunk, std::exchange(in, {}));
  const std::vector<Block>& blocks = chunks_.at(chunk);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Block& block = blocks[i];
    if (std::cmp_equal(i, pass.recomputed_blocks)) pass.recompute = Recompute::kNone;
    const Adjacent adjacent{i > 0 ? blocks[i - 1].unit : nullptr,
                            i + 1 < blocks.size() ? blocks[i + 1].unit : nullptr};
    x = with_unit(pass, *block.unit, adjacent, [&] {
      const TapeScope block_scope(pass, block.name);
      return checkpointed(Recompute::kFull, x, std::cref(block.layer));
    });
  }
  if (chunk == place_.layout.chunks() - 1) {
    x = with_unit(pass, *final_unit_, {}, [&] { return gather_tokens(final_norm_(x)); });
    // The head divides its soft cap by the temperature too, which divides the capped logits.
    x = scaled(select_supervised(x), config_.logit_scale / pass.temperature);
  }
  pass.output = {x.gradient()};
  Carried out = {x.value()};
  for (const SideValue& side : sides_before_[chunk + 1]) {
    const Var value = contiguous(take(pass, side));
    pass.output.push_back(value.gradient());
    out.push_back(value.value());
  }
  return out;
}

Decoder::Carried Decoder::backward(Pass& pass, Carried grads) {
  const Scope scope(*pass.tokens.backend, "backward");
  for (size_t i = 0; i < grads.size(); ++i) pass.output[i]->add({std::move(grads[i])});
  pass.tape.backward();
  pass.weights.wait_for_reductions();
  grads.clear();
  for (const Slot& slot : pass.input) grads.push_back(slot->take().values);
  return grads;
}

void Decoder::logits(const Pass& pass, const Tensor& hidden, const Tensor& out) const {
  const Scope scope(*pass.tokens.backend, "head");
  pass.weights.open(head_->unit(), false);
  head_->logits(pass, hidden, out);
  pass.weights.close(head_->unit(), false);
}

Tensor Decoder::losses(const Pass& pass, const Tensor& hidden, const Tensor& weights,
                       const Criterion& criterion) const {
  const Scope scope(*pass.tokens.backend, "head");
  const bool learning = weights.memory != nullptr;  // With no tokens selected, it has no columns.
  pass.weights.open(head_->unit(), learning);
  Tensor result = head_->losses(pass, hidden, weights, criterion);
  // A tied table's gradient is complete only after the embedding's backward.
  pass.weights.close(head_->unit(), learning, pass.is_last_micro_batch && head_ != embedding_);
  return result;
}

}  // namespace weft
