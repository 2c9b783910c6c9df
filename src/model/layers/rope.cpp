#include "model/layers/rope.h"

namespace weft {

Rope::Rope(const Builder& builder, const RopeConfig& config, const ops::Heads& heads,
           int64_t first_rotated)
    : heads_(heads),
      table_(builder.add_rope(config)),
      first_rotated_(first_rotated),
      adjacent_pairs_(config.adjacent_pairs) {}

void Rope::add_norms(const Builder& builder, const NormSpec& spec, const std::string& q_name,
                     const std::string& k_name) {
  norm_ = spec;
  const float start = 1 - spec.weight_offset;
  q_norm_ = builder.add_vector(q_name + ".weight", heads_.dim, start, Placement::kPartial);
  k_norm_ = k_name.empty()
                ? q_norm_
                : builder.add_vector(k_name + ".weight", heads_.dim, start, Placement::kPartial);
}

Var Rope::operator()(const Var& x) const {
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  const bool normalizes = q_norm_ != nullptr;  // Then the backward needs x.
  Var y = x.with(normalizes ? rows.matrix(x.cols()) : x.value());
  rows.run(ops::Rope{.heads = heads_,
                     .eps = norm_.eps,
                     .in = x.value(),
                     .out = y.value(),
                     .positions = pass.inputs.angle_rows,
                     .angles = pass.rope_tables[table_],
                     .q_weight = pass.weights.value(q_norm_),
                     .k_weight = pass.weights.value(k_norm_),
                     .weight_offset = norm_.weight_offset,
                     .first_rotated = first_rotated_,
                     .adjacent_pairs = adjacent_pairs_});

  // The backward works in place, so y's gradient may as well be written where x's belongs.
  y.gradient()->set_room([to_x = x.gradient()] { return to_x->room(); });
  y.on_backward(Saves::kValues, [this, &pass, rows, in = normalizes ? x.value() : Tensor(),
                                 to_x = x.gradient()](const Gradient& grad) {
    Tensor result = grad.to_overwrite(rows);
    rows.run(ops::RopeBackward{.heads = heads_,
                               .eps = norm_.eps,
                               .grad = result,
                               .positions = pass.inputs.angle_rows,
                               .angles = pass.rope_tables[table_],
                               .in = in,
                               .q_weight = pass.weights.value(q_norm_),
                               .k_weight = pass.weights.value(k_norm_),
                               .grad_q_weight = pass.weights.grad(q_norm_),
                               .grad_k_weight = pass.weights.grad(k_norm_),
                               .weight_offset = norm_.weight_offset,
                               .first_rotated = first_rotated_,
                               .adjacent_pairs = adjacent_pairs_});
    to_x->add({std::move(result)});
  });
  return y;
}

}  // namespace weft
