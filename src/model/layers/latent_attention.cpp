#include "model/layers/latent_attention.h"

#include "model/layers/attention.h"
#include "model/layers/norm.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

constexpr NormSpec kLatentNorm{.eps = 1e-6F};

Layer build_queries(const Builder& builder, const LatentAttention& spec, int64_t outputs) {
  using enum LinearSpec::Split;
  const int64_t width = builder.config.width, rank = spec.q_rank;
  if (rank == 0) return Linear(builder, "self_attn.q_proj", width, outputs, kOutputs);
  const Linear compress(builder, "self_attn.q_a_proj", width, rank, kNone, spec.bias);
  const Norm norm(builder, "self_attn.q_a_layernorm", kLatentNorm, rank);
  const Linear expand(builder, "self_attn.q_b_proj", rank, outputs, kOutputs);
  return [=](const Var& x) { return expand(norm(compress(x))); };
}

}  // namespace

Layer LatentAttention::build(const Builder& builder) const {
  using enum LinearSpec::Split;
  const int64_t width = builder.config.width, dim = plain + rope.rotated_features();
  const int64_t own = builder.share_of(heads, "heads");
  const Layer queries = build_queries(builder, *this, heads * dim);
  const Linear compress(builder, "self_attn.kv_a_proj_with_mqa", width,
                        kv_rank + rope.rotated_features(), kNone, bias);
  const Norm norm(builder, "self_attn.kv_a_layernorm", kLatentNorm, kv_rank);
  const Linear expand(
      builder,
      {{{"self_attn.kv_b_proj", {heads * plain, heads * value_dim}, heads}}, kv_rank, kOutputs});
  const Linear out(builder, "self_attn.o_proj", heads * value_dim, width, kInputs, bias);
  const Rope rotate(builder, rope, {.query_heads = own, .dim = dim}, plain);
  const DotProductAttention attend(
      builder,
      {.query_heads = own, .kv_heads = own, .dim = dim, .scale = scale, .value_dim = value_dim});

  return [=, *this](const Var& stream) {
    const TapeScope scope(stream.pass(), "attention");
    const Var x = gather_tokens(stream);
    const auto [latent, shared_key] = split(compress(x), {kv_rank});
    const auto [keys, v] = split(expand(norm(latent)), {own * plain});
    // With a row for each head of each token: [tokens * heads, dim]
    const Var plain_keys = reshape(keys, plain);
    const Var k = reshape(concatenate(plain_keys, repeat_rows(shared_key, own)), own * dim);
    const Var q = rotate(queries(x));
    return sum_over_ranks(out(attend(q, rotate(k), v)));
  };
}

}  // namespace weft
