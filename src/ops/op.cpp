// Each operation's signature.

#include "ops/op.h"

#include <algorithm>

namespace weft::ops {
namespace {

using enum Access;
using enum DType;

// An argument of this type and shape.
Argument shaped(std::string_view name, Tensor& tensor, Access access, DType dtype, int64_t rows,
                int64_t cols) {
  return {name, &tensor, access, dtype, rows, cols};
}
// One of the same type and shape as `model`, which is itself where nothing else decides.
Argument like(std::string_view name, Tensor& tensor, Access access, const Tensor& model) {
  return shaped(name, tensor, access, model.dtype, model.rows, model.cols);
}
Argument optional(Argument argument, bool needed_now = false) {
  argument.needed = needed_now;
  return argument;
}
Argument strided(Argument argument) {
  argument.strided = true;
  return argument;
}
Argument indices(std::string_view name, Tensor& tensor, int64_t count) {
  return shaped(name, tensor, kRead, kI32, 1, count);
}
Argument parameter_gradient(std::string_view name, Tensor& tensor, int64_t count) {
  return optional(shaped(name, tensor, kUpdate, kF32, 1, count));
}
Argument head_rows(std::string_view name, Tensor& tensor, Access access, const Tensor& q,
                   int64_t width) {
  return strided(shaped(name, tensor, access, q.dtype, q.rows, width));
}

Access written(bool accumulate) { return accumulate ? kUpdate : kWrite; }
bool present(const Tensor& tensor) { return static_cast<bool>(tensor); }
double elements(const Tensor& tensor) { return static_cast<double>(tensor.size()); }

// Adds the arguments of the pointwise part.
void add_arguments(Signature& whole, Pointwise& part) {
  Signature own;
  if (auto* forward = std::get_if<Activation>(&part)) own = forward->signature();
  if (auto* backward = std::get_if<ActivationBackward>(&part)) own = backward->signature();
  for (Argument& argument : own.arguments) {
    if (argument.name == "out") argument.name = "activated";
    whole.arguments.push_back(argument);
  }
}

void make_private(std::span<Argument> arguments, std::string_view name) {
  std::ranges::find(arguments, name, &Argument::name)->access = kPrivate;
}

// Of one product over all the (query, key) pairs that the mask leaves.
double attention_product_flops(const Heads& heads, const Sequences& sequences) {
  double pairs = 0;
  for (int64_t i = 0; i < sequences.count(); ++i) {
    const int64_t length = sequences.host[i + 1] - sequences.host[i];
    const int64_t hidden = first_visible(length - 1, heads.window);
    pairs += static_cast<double>(length * (length + 1) - hidden * (hidden + 1)) / 2;
  }
  return 2 * pairs * static_cast<double>(heads.query_width());
}

}  // namespace

Signature signature_of(Op& op) {
  return std::visit([](auto& chosen) { return chosen.signature(); }, op);
}

Signature Fill::signature() { return {"fill", {like("out", out, kWrite, out)}}; }

Signature FillNormal::signature() { return {"fill_normal", {like("out", out, kWrite, out)}}; }

Signature Copy::signature() {
  return {"copy",
          {strided(like("in", in, kRead, in)),
           strided(shaped("out", out, written(accumulate), out.dtype, in.rows, in.cols))}};
}

Signature GatherRows::signature() {
  return {"gather_rows",
          {shaped("table", table, kRead, out.dtype, table.rows, out.cols),
           indices("index", index, out.rows), like("out", out, written(accumulate), out)}};
}

Signature ScatterRows::signature() {
  return {"scatter_rows",
          {like("in", in, kRead, in), indices("index", index, in.rows),
           shaped("table", table, kUpdate, kF32, table.rows, in.cols)},
          elements(in)};
}

Signature ColumnSum::signature() {
  return {"column_sum",
          {like("in", in, kRead, in), shaped("out", out, kUpdate, kF32, 1, in.cols)},
          elements(in)};
}

Signature Sum::signature() {
  return {"sum",
          {shaped("in", in, kRead, kF32, 1, in.cols), shaped("out", out, kUpdate, kF32, 1, 1)},
          elements(in)};
}

Matmul Matmul::group(int64_t index, int64_t begin, int64_t end) const {
  const auto own_weight = [&](const Tensor& stack) {
    const int64_t rows = stack.rows / group_count();
    return stack.slice_rows(index * rows, rows);
  };
  const auto own_rows = [&](const Tensor& all) { return all.slice_rows(begin, end - begin); };
  const bool of_weights = form == MatmulForm::kAtB;
  return {.form = form,
          .a = own_rows(a),
          .b = of_weights ? own_rows(b) : own_weight(b),
          .out = of_weights ? own_weight(out) : own_rows(out),
          .scale = scale,
          .accumulate = accumulate};
}

Signature Matmul::signature() {
  const bool of_weights = form == MatmulForm::kAtB;
  const int64_t m = of_weights ? a.cols : a.rows;
  const int64_t n = out.cols;
  const int64_t k = depth();
  const int64_t b_rows = (form == MatmulForm::kABt ? n : k) * (of_weights ? 1 : group_count());
  const int64_t out_rows = m * (of_weights ? group_count() : 1);
  const DType out_type = (groups ? of_weights : out.dtype == kF32) ? kF32 : storage_type(a.dtype);
  const bool narrow = is_fp8(a.dtype);
  return {"matmul",
          {strided(like("a", a, kRead, a)),
           strided(shaped("b", b, kRead, narrow ? kE4M3 : a.dtype, b_rows,
                          form == MatmulForm::kABt ? k : n)),
           optional(shaped("bias", bias, kRead, out_type, groups ? 0 : 1, n)),
           optional(indices("groups", groups, groups.cols)),
           optional(shaped("a_scale", a_scale, kRead, kF32, 1, 1), narrow),
           optional(shaped("b_scale", b_scale, kRead, kF32, 1, 1), narrow),
           strided(shaped("out", out, written(accumulate), out_type, out_rows, n))},
          2 * static_cast<double>(m * n) * static_cast<double>(k)};
}

Signature FusedMatmul::signature() {
  Signature whole = matmul.signature();
  whole.name = "fused_matmul";
  const Tensor& out = matmul.out;
  const bool turned = lora_form == MatmulForm::kABt;
  whole.arguments.push_back(
      optional(strided(shaped("lora_a", lora_a, kRead, out.dtype, out.rows, lora_a.cols))));
  whole.arguments.push_back(
      optional(shaped("lora_b", lora_b, kRead, out.dtype, turned ? out.cols : lora_a.cols,
                      turned ? lora_a.cols : out.cols),
               present(lora_a)));
  whole.flops += 2 * elements(out) * static_cast<double>(lora_a.cols);
  add_arguments(whole, epilogue);
  if (std::holds_alternative<ActivationBackward>(epilogue)) {
    make_private(whole.arguments, "out");
    make_private(whole.arguments, "grad_out");
  }
  return whole;
}

Signature Quantize::signature() {
  const DType type = out.values.dtype == kE5M2 ? kE5M2 : kE4M3;
  Signature whole{is_plain()              ? "quantize"
                  : prologue.index() == 1 ? "quantize_activation"
                                          : "quantize_gradient",
                  {shaped("wide", in, keeps_in ? kRead : kPrivate, kBF16, in.rows,
                          round_up(in.cols, Quantized::kDepthStep)),
                   shaped("last_scale", last_scale, kPrivate, kF32, 1, 1),
                   shaped("values", out.values, kWrite, type, in.rows, in.cols),
                   optional(shaped("transposed", out.transposed, kWrite, type, in.cols,
                                   round_up(in.rows, Quantized::kDepthStep))),
                   shaped("scale", out.scale, kWrite, kF32, 1, 1)},
                  elements(in)};
  add_arguments(whole, prologue);
  for (Argument& argument : whole.arguments) {
    if (!keeps_in && *argument.tensor && argument.tensor->memory == in.memory)
      argument.access = kPrivate;
  }
  return whole;
}

Signature Norm::signature() {
  return {"norm",
          {like("in", in, kRead, in), optional(like("addend", addend, kRead, in), present(sum)),
           shaped("weight", weight, kRead, in.dtype, 1, in.cols),
           optional(like("bias", bias, kRead, weight)),
           optional(like("sum", sum, kWrite, in), present(addend)), like("out", out, kWrite, in),
           shaped("stats", stats, kWrite, kF32, in.rows, 2)},
          elements(in)};
}

Signature NormBackward::signature() {
  return {"norm_backward",
          {like("in", in, kRead, in), shaped("weight", weight, kRead, in.dtype, 1, in.cols),
           shaped("stats", stats, kRead, kF32, in.rows, 2), like("grad_out", grad_out, kRead, in),
           optional(like("grad_residual", grad_residual, kRead, in)),
           like("grad_in", grad_in, kWrite, in),
           parameter_gradient("grad_weight", grad_weight, in.cols),
           parameter_gradient("grad_bias", grad_bias, in.cols),
           parameter_gradient("grad_in_sum", grad_in_sum, in.cols)},
          elements(in)};
}

Signature Activation::signature() {
  return {"activation",
          {shaped("in", in, kRead, out.dtype, out.rows, out.cols * (gated() ? 2 : 1)),
           like("out", out, kWrite, out)},
          elements(out)};
}

Signature ActivationBackward::signature() {
  return {
      "activation_backward",
      {shaped("in", in, kRead, grad_out.dtype, grad_out.rows, grad_out.cols * (gated() ? 2 : 1)),
       like("grad_out", grad_out, kRead, grad_out), like("grad_in", grad_in, kWrite, in),
       optional(like("out", out, kWrite, grad_out)),
       parameter_gradient("grad_in_sum", grad_in_sum, in.cols)},
      elements(grad_out)};
}

int64_t Sequences::longest() const {
  int64_t most = 0;
  for (int64_t i = 0; i < count(); ++i) most = std::max<int64_t>(most, host[i + 1] - host[i]);
  return most;
}

Signature Rope::signature() {
  const int64_t width = heads.query_width() + heads.kv_width();
  return {"rope",
          {head_rows("in", in, kRead, in, width), indices("positions", positions, in.rows),
           shaped("angles", angles, kRead, kF32, angles.rows, heads.dim),
           optional(shaped("q_weight", q_weight, kRead, in.dtype, 1, heads.dim)),
           optional(like("k_weight", k_weight, kRead, q_weight), present(q_weight)),
           head_rows("out", out, kWrite, in, width)},
          elements(in)};
}

Signature RopeBackward::signature() {
  const int64_t width = heads.query_width() + heads.kv_width();
  return {"rope_backward",
          {indices("positions", positions, grad.rows),
           shaped("angles", angles, kRead, kF32, angles.rows, heads.dim),
           optional(head_rows("in", in, kRead, grad, width), present(q_weight)),
           optional(shaped("q_weight", q_weight, kRead, grad.dtype, 1, heads.dim)),
           optional(like("k_weight", k_weight, kRead, q_weight), present(q_weight)),
           head_rows("grad", grad, kUpdate, grad, width),
           parameter_gradient("grad_q_weight", grad_q_weight, heads.dim),
           parameter_gradient("grad_k_weight", grad_k_weight, heads.dim)},
          elements(grad)};
}

Signature Attention::signature() {
  return {"attention",
          {indices("starts", sequences.starts, sequences.count() + 1),
           head_rows("q", q, kRead, q, heads.query_width()),
           head_rows("k", k, kRead, q, heads.kv_width()),
           head_rows("v", v, kRead, q, heads.kv_width()), like("out", out, kWrite, q),
           optional(shaped("lse", lse, kPrivate, kF32, q.rows, heads.query_heads))},
          2 * attention_product_flops(heads, sequences)};
}

Signature AttentionBackward::signature() {
  return {
      "attention_backward",
      {indices("starts", sequences.starts, sequences.count() + 1),
       head_rows("q", q, kRead, q, heads.query_width()),
       head_rows("k", k, kRead, q, heads.kv_width()), head_rows("v", v, kRead, q, heads.kv_width()),
       like("out", out, kRead, q), shaped("lse", lse, kPrivate, kF32, q.rows, heads.query_heads),
       like("grad_out", grad_out, kRead, q), strided(like("grad_q", grad_q, kWrite, q)),
       strided(like("grad_k", grad_k, kWrite, k)), strided(like("grad_v", grad_v, kWrite, v))},
      5 * attention_product_flops(heads, sequences)};  // The scores are computed again.
}

Signature CachedAttention::signature() {
  return {
      "cached_attention",
      {head_rows("q", q, kRead, q, heads.query_width()),
       head_rows("k", k, kRead, q, heads.kv_width()), head_rows("v", v, kRead, q, heads.kv_width()),
       indices("slots", slots, q.rows), indices("positions", positions, q.rows),
       shaped("cache", cache, kPrivate, q.dtype, cache.rows, 2 * heads.kv_width()),
       like("out", out, kWrite, q)},
      2 * elements(q) * static_cast<double>(capacity)};  // At half full.
}

Signature Route::signature() {
  const int64_t tokens = logits.rows;
  const int64_t experts = logits.cols;
  return {"route",
          {like("logits", logits, kRead, logits),
           shaped("probabilities", probabilities, kWrite, kF32, tokens, experts),
           shaped("choices", choices, kWrite, kI32, tokens, choices.cols),
           shaped("weights", weights, kWrite, kF32, tokens, choices.cols),
           like("places", places, kWrite, choices),
           shaped("sources", sources, kWrite, kI32, 1, choices.size()),
           shaped("groups", groups, kWrite, kI32, 1, experts + 1),
           optional(shaped("load", load, kUpdate, kF32, 2, experts))},
          elements(logits)};
}

Signature RouteBackward::signature() {
  const int64_t tokens = grad_logits.rows;
  const int64_t experts = grad_logits.cols;
  return {"route_backward",
          {shaped("probabilities", probabilities, kRead, kF32, tokens, experts),
           shaped("choices", choices, kRead, kI32, tokens, choices.cols),
           shaped("grad_weights", grad_weights, kRead, kF32, tokens, choices.cols),
           shaped("load", load, kRead, kF32, 2, experts),
           like("grad_logits", grad_logits, kWrite, grad_logits)},
          elements(grad_logits)};
}

Signature Combine::signature() {
  const int64_t k = in.rows / std::max<int64_t>(out.rows, 1);
  return {"combine",
          {shaped("in", in, kRead, out.dtype, out.rows * k, out.cols),
           optional(shaped("places", places, kRead, kI32, out.rows, k)),
           optional(shaped("weights", weights, kRead, kF32, out.rows, k)),
           like("out", out, written(accumulate), out)},
          elements(in)};
}

Signature CombineBackward::signature() {
  return {"combine_backward",
          {shaped("in", in, kRead, grad_out.dtype, weights.size(), grad_out.cols),
           optional(shaped("places", places, kRead, kI32, grad_out.rows, weights.cols)),
           shaped("weights", weights, kRead, kF32, grad_out.rows, weights.cols),
           like("grad_out", grad_out, kRead, grad_out), like("grad_in", grad_in, kWrite, in),
           like("grad_weights", grad_weights, kWrite, weights)},
          elements(in)};
}

Signature ShardLoss::signature() {
  return {"shard_loss",
          {shaped("logits", logits, kRead, logits.dtype, logits.rows, std::max(vocab, logits.cols)),
           indices("targets", targets, logits.rows),
           shaped("stats", stats, kWrite, kF32, logits.rows, 2)},
          elements(logits)};
}

Signature CrossEntropy::signature() {
  return {"cross_entropy",
          {indices("targets", targets, logits.rows),
           optional(shaped("weights", weights, kRead, kF32, 1, logits.rows)),
           optional(shaped("shards", shards, kRead, kF32, shards.rows, 2)),
           shaped("losses", losses, kWrite, kF32, 1, logits.rows),
           shaped("logits", logits, weights ? kUpdate : kRead, logits.dtype, logits.rows,
                  std::max(vocab, logits.cols))},
          elements(logits)};
}

Signature Preference::signature() {
  return {"preference",
          {shaped("losses", losses, kRead, kF32, 1, losses.cols),
           indices("starts", starts, totals.cols + 1),
           optional(like("reference", reference, kRead, totals), present(weights)),
           shaped("totals", totals, kWrite, kF32, 1, totals.cols / 2 * 2),
           optional(like("weights", weights, kWrite, losses), present(reference))},
          elements(losses)};
}

Signature Sample::signature() {
  return {"sample",
          {shaped("logits", logits, seen ? kUpdate : kRead, kF32, logits.rows,
                  std::max(vocab, logits.cols)),
           indices("slots", slots, logits.rows), indices("positions", positions, logits.rows),
           optional(shaped("seen", seen, kUpdate, kI32, logits.rows, vocab)),
           shaped("tokens", tokens, kWrite, kI32, 1, logits.rows)},
          elements(logits)};
}

Signature AdamW::signature() {
  return {
      "adamw",
      {shaped("master", master, kUpdate, kF32, 1, master.cols), like("grad", grad, kUpdate, master),
       like("mean", mean, kUpdate, master), like("variance", variance, kUpdate, master),
       optional(shaped("compute_weights", compute_weights, kWrite, kBF16, 1, master.cols))},
      elements(master)};
}

}  // namespace weft::ops
