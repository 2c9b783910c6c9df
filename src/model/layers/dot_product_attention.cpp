#include "model/layers/dot_product_attention.h"

#include <array>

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
      share_(builder.place, heads.query_heads, heads.group()),
      cache_(builder.add_cache({heads.cache_width(), heads.window}, options.shared_cache)) {
  builder.description.mixers.push_back({heads.query_heads, "attention heads"});
  if (options.sinks.empty()) return;
  sinks_ =
      builder.add(builder.split_vector(options.sinks, heads.query_heads * builder.place.layout.tp));
}

Var DotProductAttention::operator()(const Var& q, const Var& k, const Var& v) const {
  // A list's items are evaluated in order, as the ranks' messages must be.
  const std::array in{share_.to_heads(q), share_.to_key_heads(k), share_.to_key_heads(v)};
  return share_.to_tokens(attend(in[0], in[1], in[2]));
}

Var DotProductAttention::attend(const Var& q, const Var& k, const Var& v) const {
  const Pass& pass = q.pass();
  const Rows& rows = q.rows();
  ops::Heads own = heads_;
  own.query_heads = share_.heads();
  own.kv_heads = share_.key_heads();
  Var y = q.with(rows.matrix(own.out_width()));
  if (pass.cache != nullptr) {
    const auto& [cache, table] = pass.cache->layers[cache_];
    rows.run(ops::PagedAttention{heads_, pass.inputs.sequences, q.value(), k.value(), v.value(),
                                 pass.inputs.positions, table, cache, y.value(),
                                 pass.weights.value(sinks_), pass.cache->context,
                                 mean_visible(pass.cache->positions, heads_.window)});
    return y;
  }
  const Tensor lse = pass.tape.records() ? rows.matrix(own.query_heads, DType::kF32) : Tensor();
  ops::Attention op{own,       pass.inputs.sequences,
                    q.value(), k.value(),
                    v.value(), y.value(),
                    lse,       share_.columns_of(pass.weights.value(sinks_))};
  rows.run(op);
  op.sinks = {};  // Weights may move before the backward pass.

  y.on_backward(Saves::kValues,
                [op, &pass, rows, sinks = sinks_, share = share_, to_q = q.gradient(),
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
                                                        share.columns_of(pass.weights.value(sinks)),
                                                        share.columns_of(pass.weights.grad(sinks))};
                  rows.run(backward);
                  to_q->add({backward.grad_q});
                  to_k->add({backward.grad_k});
                  to_v->add({backward.grad_v});
                });
  return y;
}

}  // namespace weft
