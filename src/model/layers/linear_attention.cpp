#include "model/layers/linear_attention.h"

#include <array>

namespace weft {
namespace {

template <class Op>
Tensor recurrent_workspace(const Rows& rows, const ops::RecurrentHeads& heads) {
  return rows.fixed(DType::kF32, 1, Op::workspace_size(heads, rows.capacity))
      .slice_cols(0, Op::workspace_size(heads, rows.count));
}

}  // namespace

LinearAttention::LinearAttention(const Builder& builder, const ops::RecurrentHeads& own_heads)
    : heads_(own_heads),
      share_(builder.place, own_heads.value_heads, own_heads.group()),
      state_(builder.add_cache({.width = own_heads.state_size(), .is_state = true})) {
  builder.description.mixers.push_back({heads_.value_heads, "recurrent heads"});
  if (std::max(heads_.key_dim, heads_.value_dim) > ops::RecurrentHeads::kMostDim) {
    refuse("config.json gives a recurrent layer a state of {} × {}. Neither may exceed {}.",
           heads_.key_dim, heads_.value_dim, ops::RecurrentHeads::kMostDim);
  }
}

Var LinearAttention::operator()(const Var& q, const Var& k, const Var& v, const Var& log_decay,
                                const Var& beta) const {
  const std::array in{share_.to_key_heads(q), share_.to_key_heads(k), share_.to_heads(v),
                      share_.to_heads(log_decay), share_.to_heads(beta)};
  return share_.to_tokens(recur(in[0], in[1], in[2], in[3], in[4]));
}

Var LinearAttention::recur(const Var& q, const Var& k, const Var& v, const Var& log_decay,
                           const Var& beta) const {
  const Pass& pass = q.pass();
  const Rows& rows = q.rows();
  ops::RecurrentHeads own = heads_;
  own.key_heads = share_.key_heads();
  own.value_heads = share_.heads();
  const ops::Recurrence in{own,
                           pass.inputs.sequences,
                           pass.inputs.all_positions,
                           q.value(),
                           k.value(),
                           v.value(),
                           log_decay.value(),
                           beta.value()};
  Var y = q.with(rows.matrix(v.cols()));
  ops::LinearAttention op{in, y.value(), recurrent_workspace<ops::LinearAttention>(rows, own)};
  if (pass.cache != nullptr) {
    op.slots = pass.inputs.slots;
    op.states = pass.cache->layers[state_].values;
  }
  rows.run(op);

  y.on_backward(Saves::kValues, [in, rows, to_q = q.gradient(), to_k = k.gradient(),
                                 to_v = v.gradient(), to_log_decay = log_decay.gradient(),
                                 to_beta = beta.gradient()](const Gradient& grad) {
    const ops::LinearAttentionBackward backward{
        in,
        grad.values,
        to_q->room(),
        to_k->room(),
        to_v->room(),
        to_log_decay->room(),
        to_beta->room(),
        recurrent_workspace<ops::LinearAttentionBackward>(rows, in.heads)};
    rows.run(backward);
    to_q->add({backward.grad_q});
    to_k->add({backward.grad_k});
    to_v->add({backward.grad_v});
    to_log_decay->add({backward.grad_log_decay});
    to_beta->add({backward.grad_beta});
  });
  return y;
}

}  // namespace weft
