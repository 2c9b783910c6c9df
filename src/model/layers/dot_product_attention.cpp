#include "model/layers/dot_product_attention.h"

namespace weft {
namespace {

double mean_visible(std::span<const int32_t> positions, int64_t window) {
  int64_t keys = 0;
  for (const int32_t position : positions)
    keys += position + 1 - ops::first_visible(position, window);
  return static_cast<double>(keys) / static_cast<double>(positions.size());
}

}  // namespace

DotProductAttention::DotProductAttention(const Builder& builder, const ops::Heads& heads,
                                         const Options& options)
    : heads_(heads),
      cache_(builder.add_cache({heads.cache_width(), heads.window}, options.shared_cache)) {
  if (options.sinks.empty()) return;
  sinks_ =
      builder.add(builder.split_vector(options.sinks, heads.query_heads * builder.place.layout.tp));
}

Var DotProductAttention::operator()(const Var& q, const Var& k, const Var& v) const {
  const Pass& pass = q.pass();
  const Rows& rows = q.rows();
  Var y = q.with(rows.matrix(heads_.out_width()));
  if (pass.cache != nullptr) {
    const auto& [cache, table] = pass.cache->layers[cache_];
    rows.run(ops::PagedAttention{heads_, pass.inputs.sequences, q.value(), k.value(), v.value(),
                                 pass.inputs.positions, table, cache, y.value(),
                                 pass.weights.value(sinks_), pass.cache->context,
                                 mean_visible(pass.cache->positions, heads_.window)});
    return y;
  }
  const Tensor lse = pass.tape.records() ? rows.matrix(heads_.query_heads, DType::kF32) : Tensor();
  ops::Attention op{heads_, pass.inputs.sequences,     q.value(), k.value(), v.value(), y.value(),
                    lse,    pass.weights.value(sinks_)};
  rows.run(op);
  op.sinks = {};  // Weights may move before the backward pass.

  y.on_backward(Saves::kValues, [op, &pass, rows, sinks = sinks_, to_q = q.gradient(),
                                 to_k = k.gradient(), to_v = v.gradient()](const Gradient& grad) {
    const ops::AttentionBackward backward{op.heads,
                                          op.sequences,
                                          op.q,
                                          op.k,
                                          op.v,
                                          op.out,
                                          op.lse,
                                          grad.values,
                                          to_q->room(),
                                          to_k->room(),
                                          to_v->room(),
                                          pass.weights.value(sinks),
                                          pass.weights.grad(sinks)};
    rows.run(backward);
    to_q->add({backward.grad_q});
    to_k->add({backward.grad_k});
    to_v->add({backward.grad_v});
  });
  return y;
}

}  // namespace weft
