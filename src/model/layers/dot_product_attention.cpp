#include "model/layers/dot_product_attention.h"

namespace weft {

Var DotProductAttention::operator()(const Var& q, const Var& k, const Var& v) const {
  const Pass& pass = q.pass();
  const Rows& rows = q.rows();
  Var y = q.with(rows.matrix(q.cols()));
  if (pass.cache != nullptr) {
    rows.run(ops::CachedAttention{heads_, pass.cache->capacity, q.value(), k.value(), v.value(),
                                  pass.inputs.slots, pass.inputs.positions,
                                  pass.cache->tensors[cache_], y.value()});
    return y;
  }
  const Tensor lse = pass.tape.records() ? rows.matrix(heads_.query_heads, DType::kF32) : Tensor();
  const ops::Attention op{heads_, pass.inputs.sequences, q.value(), k.value(), v.value(), y.value(),
                          lse};
  rows.run(op);

  y.on_backward(Saves::kValues, [op, rows, to_q = q.gradient(), to_k = k.gradient(),
                                 to_v = v.gradient()](const Gradient& grad) {
    const ops::AttentionBackward backward{op.heads,     op.sequences, op.q,        op.k,
                                          op.v,         op.out,       op.lse,      grad.values,
                                          to_q->room(), to_k->room(), to_v->room()};
    rows.run(backward);
    to_q->add({backward.grad_q});
    to_k->add({backward.grad_k});
    to_v->add({backward.grad_v});
  });
  return y;
}

}  // namespace weft
