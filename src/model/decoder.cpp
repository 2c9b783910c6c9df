#include "model/decoder.h"

#include <fmt/core.h>

#include <utility>

#include "model/rope.h"

namespace weft {

std::vector<int64_t> chunk_bounds(const ModelConfig& c, const Layout& layout) {
  const int chunks = layout.chunks();
  const int64_t layers = std::ssize(c.layers);
  const int64_t inner =
      c.experts.count > 0 ? c.experts.chosen * c.experts.inner + c.experts.shared_inner : c.inner;
  const int64_t block_rows =
      2 * (c.heads + c.key_heads) * c.head_dim + (std::ssize(c.names.mlp.up) + 1) * inner;
  const double head = layout.even != 0 ? 0 : static_cast<double>(c.vocab) / block_rows;
  const double work = layers + head;  // In blocks.
  std::vector<int64_t> bounds = {0};
  for (int i = 1; i < chunks; ++i) {
    bounds.push_back(std::clamp<int64_t>(std::llround(work * i / chunks), bounds.back() + 1,
                                         layers - (chunks - i)));
  }
  bounds.push_back(layers);
  return bounds;
}

Builder Decoder::new_unit(std::string prefix) {
  return {config_, lora_, place_, trainable_, units_.emplace_back(), std::move(prefix)};
}

Decoder::Decoder(ModelConfig config, Lora lora, const MeshCoordinate& place, bool trainable)
    : config_(std::move(config)), lora_(std::move(lora)), place_(place), trainable_(trainable) {
  const WeightNames& names = config_.names;
  const auto new_table = [&](const Weight& table, std::span<const int32_t> trained, Unit::Tie tie) {
    const Builder builder = new_unit("");
    if (config_.tied && place.layout.pp > 1) builder.unit.tie = tie;
    return std::make_shared<Vocabulary>(builder, table, trained);
  };
  if (place.holds_chunk(0))
    embedding_ = new_table(config_.embedding(), lora_.embedding_tokens, Unit::Tie::kOriginal);
  if (place.holds_chunk(0) && config_.learned_positions()) {
    const Builder builder = new_unit("");
    const Weight table{names.body + names.positions + ".weight", config_.max_positions,
                       config_.width};
    positions_unit_ = &builder.unit;
    positions_ = builder.add({.rows = table.rows,
                              .cols = table.cols,
                              .pieces = {{table, 0, 0, table.rows, table.cols}},
                              .stddev = config_.init_stddev});
  }
  const std::vector<int64_t> bounds = chunk_bounds(config_, place.layout);
  for (int chunk = place.pp(); chunk < place.layout.chunks(); chunk += place.layout.pp) {
    for (int64_t layer = bounds[chunk]; layer < bounds[chunk + 1]; ++layer) {
      chunks_[chunk].emplace_back(
          new_unit(fmt::format("{}{}.{}.", names.body, names.blocks, layer)), layer, angles_);
    }
  }
  if (!place.holds_chunk(place.layout.chunks() - 1)) return;
  final_norm_.emplace(new_unit(names.body), names.final_norm);
  final_unit_ = &units_.back();
  head_ = config_.tied && embedding_
              ? embedding_
              : new_table(config_.head(), config_.tied ? lora_.embedding_tokens : lora_.head_tokens,
                          Unit::Tie::kCopy);
}

void Decoder::allocate(Backend& backend, const Groups& groups, DType dtype, int64_t positions) {
  store_.emplace(backend, groups, dtype, units_);
  if (config_.learned_positions()) return;
  angles_ = backend.allocate(DType::kF32, positions, config_.head_dim);
  if (backend.holds_data()) backend.upload(rope_angles(config_.rope, positions), angles_);
}

Tensor Decoder::embed(const Step& step) {
  const Scope scope(step.backend, "embedding");
  store_->open(embedding_->unit(), step.arena, false);
  const Tensor x = embedding_->look_up(step);
  store_->close(embedding_->unit(), false);
  if (positions_ != nullptr) {
    store_->open(*positions_unit_, step.arena, false);
    if (place_.tp() == 0)
      step.run(ops::GatherRows{positions_->value, step.inputs->positions, x, true});
    store_->close(*positions_unit_, false);
  }
  return step.reduce(x);
}

void Decoder::embed_backward(const Step& step, const Tensor& grad, bool complete) {
  if (!embedding_->learns()) return;
  const Scope scope(step.backend, "embedding");
  const Tensor whole = step.gather(grad);
  if (positions_ != nullptr && !positions_->frozen) {
    store_->open(*positions_unit_, step.arena, true);
    step.run(ops::ScatterRows{whole, step.inputs->positions, positions_->grad});
    store_->close(*positions_unit_, true, complete);
  }
  store_->open(embedding_->unit(), step.arena, true);
  embedding_->look_up_backward(step, whole);
  store_->close(embedding_->unit(), true, complete);
}

Tensor Decoder::select(const Step& step, const Stream& x, Saved& saved) {
  store_->open(*final_unit_, step.arena, false);
  const Tensor normed = final_norm_->forward(step, x, saved.final_norm);
  store_->close(*final_unit_, false);
  Tensor hidden = selected(step).rows(config_.width);
  selected(step).run(ops::GatherRows{normed, step.inputs->selected, hidden});
  return hidden;
}

Gradient Decoder::select_backward(const Step& step, const Tensor& grad, const Saved& saved,
                                  bool complete) {
  const Tensor partial = step.rows(config_.width);
  step.run(grad.rows > 0 ? ops::Op(ops::GatherRows{grad, step.inputs->selection, partial})
                         : ops::Fill{partial});
  store_->open(*final_unit_, step.arena, true);
  Gradient result = final_norm_->backward(step, partial, {}, saved.final_norm, false);
  store_->close(*final_unit_, true, complete);
  return result;
}

Tensor Decoder::forward(const Step& step, int chunk, Tensor in, Saved& saved) {
  const Scope scope(step.backend, "forward");
  const std::vector<Block>& blocks = chunks_.at(chunk);
  Stream x{chunk == 0 ? embed(step) : std::move(in)};
  saved.blocks.resize(blocks.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    store_->open(blocks[i].unit(), step.arena, false);
    if (i + 1 < blocks.size()) store_->prefetch(blocks[i + 1].unit(), step.arena);
    x = blocks[i].forward(step, std::move(x), saved.blocks[i]);
    store_->close(blocks[i].unit(), false);
  }
  if (is_last(chunk)) return select(step, x, saved);
  step.stream().run(ops::Copy{x.base, x.update, true});
  return x.update;
}

Tensor Decoder::backward(const Step& step, int chunk, Tensor grad, Saved saved, bool complete) {
  const Scope scope(step.backend, "backward");
  const std::vector<Block>& blocks = chunks_.at(chunk);
  Gradient flowing{std::move(grad)};
  if (is_last(chunk)) flowing = select_backward(step, flowing.values, saved, complete);
  for (size_t i = blocks.size(); i-- > 0;) {
    store_->open(blocks[i].unit(), step.arena, true);
    if (i > 0) store_->prefetch(blocks[i - 1].unit(), step.arena);
    flowing = blocks[i].backward(step, std::move(flowing), std::move(saved.blocks[i]));
    store_->close(blocks[i].unit(), true, complete);
  }
  if (chunk == 0) embed_backward(step, flowing.values, complete);
  store_->settle();
  return flowing.values;
}

Tensor Decoder::logits(const Step& step, const Tensor& hidden) {
  const Scope scope(step.backend, "head");
  store_->open(head_->unit(), step.arena, false);
  Tensor result = head_->logits(step, hidden);
  store_->close(head_->unit(), false);
  return result;
}

Tensor Decoder::losses(const Step& step, const Tensor& hidden, const Tensor& weights,
                       bool complete) {
  const Scope scope(step.backend, "head");
  const bool learning = weights.memory != nullptr;  // With no tokens selected, it has no columns.
  store_->open(head_->unit(), step.arena, learning);
  Tensor result = head_->losses(selected(step), hidden, weights);
  store_->close(head_->unit(), learning, complete && head_ != embedding_);
  return result;
}

}  // namespace weft
