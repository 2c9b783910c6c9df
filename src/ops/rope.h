#pragma once

// Rotary position embeddings (RoPE), with the QK-norm that may come before them.

#include "kernels/launch.h"
#include "ops/attention.h"

namespace weft::ops {

// The `angles` argument of Rope and of its backward.
inline Argument angle_table(Tensor& angles, const Heads& heads, int64_t first_rotated) {
  require(angles.cols % 2 == 0 && first_rotated >= 0 && first_rotated + angles.cols <= heads.dim,
          "rope: the rotated features should be whole pairs within a head");
  return shaped("angles", angles, kRead, kF32, angles.rows, angles.cols);
}

// Each head of q and k is RMS-normalized if there are weights. Then its angles.cols features from
// first_rotated on are rotated in pairs, pair i by its position's angle i. Among those features,
// pair i is (i, i + angles.cols / 2), or with adjacent_pairs (2i, 2i + 1).
struct Rope {
  Heads heads;
  float eps = 0;
  Tensor in, out;             // [tokens, (query_heads + kv_heads) * dim]. They may be the same.
  Tensor positions;           // int32 [1, tokens]
  Tensor angles;              // fp32 [any, at most dim]: a cosine for each pair, then the sines.
  Tensor q_weight, k_weight;  // Optional, together: [1, dim].
  float weight_offset = 0;    // As in Norm.
  int64_t first_rotated = 0;
  bool adjacent_pairs = false;

  Signature signature() {
    const int64_t width = heads.query_width() + heads.kv_width();
    return {"rope",
            {head_rows("in", in, kRead, in, width), indices("positions", positions, in.rows),
             angle_table(angles, heads, first_rotated),
             optional(shaped("q_weight", q_weight, kRead, in.dtype, 1, heads.dim)),
             optional(like("k_weight", k_weight, kRead, q_weight), present(q_weight)),
             head_rows("out", out, kWrite, in, width)},
            elements(in)};
  }
};

// Turns the gradient of Rope's `out` into that of its `in`, in place.
struct RopeBackward {
  Heads heads;
  float eps = 0;
  Tensor grad, positions, angles;
  Tensor in, q_weight, k_weight;        // Optional, together.
  Tensor grad_q_weight, grad_k_weight;  // Each optional.
  float weight_offset = 0;
  int64_t first_rotated = 0;
  bool adjacent_pairs = false;

  Signature signature() {
    const int64_t width = heads.query_width() + heads.kv_width();
    return {"rope_backward",
            {indices("positions", positions, grad.rows), angle_table(angles, heads, first_rotated),
             optional(head_rows("in", in, kRead, grad, width), present(q_weight)),
             optional(shaped("q_weight", q_weight, kRead, grad.dtype, 1, heads.dim)),
             optional(like("k_weight", k_weight, kRead, q_weight), present(q_weight)),
             head_rows("grad", grad, kUpdate, grad, width),
             parameter_gradient("grad_q_weight", grad_q_weight, heads.dim),
             parameter_gradient("grad_k_weight", grad_k_weight, heads.dim)},
            elements(grad)};
  }
};

// Whether all of a head is rotated, its first half against its second, as in most models.
template <class RopeOp>
bool rotates_halves(const RopeOp& op) {
  return op.angles.cols == op.heads.dim && !op.adjacent_pairs;
}

}  // namespace weft::ops

namespace weft::kernels {

// Rotates one head of a token, whose feature i is x(i).
class Rotation {
 public:
  // `direction` is 1, or -1 to rotate back.
  template <class RopeOp>
  Rotation(const RopeOp& op, float direction)
      : angles_(op.angles),
        positions_(op.positions),
        dim_(op.heads.dim),
        first_(op.first_rotated),
        pairs_(op.angles.cols / 2),
        adjacent_(op.adjacent_pairs),
        direction_(direction) {}

  // Feature i of the result.
  template <class Features>
  WEFT_DEVICE float feature(int64_t token, int i, const Features& x) const {
    const int place = i - first_;
    if (place < 0 || place >= 2 * pairs_) return x(i);
    const int pair = adjacent_ ? place / 2 : place < pairs_ ? place : place - pairs_;
    const Floats<2> both = rotate_pair(token, pair, x);
    return i == low(pair) ? both[0] : both[1];
  }

  // Calls store(i, feature i of the result) for each i. It may overwrite x(i).
  template <class Team, class Features, class Store>
  WEFT_DEVICE void apply(const Team& team, int64_t token, const Features& x,
                         const Store& store) const {
    team.each(pairs_, [&](int pair) {
      const Floats<2> both = rotate_pair(token, pair, x);
      store(low(pair), both[0]);
      store(high(pair), both[1]);
    });
    team.each(dim_ - 2 * pairs_, [&](int unrotated) {
      const int i = unrotated < first_ ? unrotated : unrotated + 2 * pairs_;
      store(i, x(i));
    });
  }

 private:
  WEFT_DEVICE int low(int pair) const { return first_ + (adjacent_ ? 2 * pair : pair); }
  WEFT_DEVICE int high(int pair) const { return low(pair) + (adjacent_ ? 1 : pairs_); }
  template <class Features>
  WEFT_DEVICE Floats<2> rotate_pair(int64_t token, int pair, const Features& x) const {
    const float cos = angles_(positions_[token], pair);
    const float sin = direction_ * angles_(positions_[token], pairs_ + pair);
    const float a = x(low(pair)), b = x(high(pair));
    return {{a * cos - b * sin, b * cos + a * sin}};
  }

  TypedView<float> angles_;
  TypedView<int32_t> positions_;
  int dim_, first_, pairs_;
  bool adjacent_;
  float direction_;
};

// 1 / the root mean square of the `dim` values of a row from column `first` on.
template <class Team>
WEFT_DEVICE float inverse_rms(const Team& team, const View& x, int64_t row, int first, int dim,
                              float eps) {
  return 1 /
         sqrtf(team.mean(dim, [&](int i) { return x(row, first + i) * x(row, first + i); }) + eps);
}

// A team takes one head of one token.
template <class Launcher>
void launch(Launcher& launcher, const ops::Rope& op) {
  const View in = op.in, out = op.out, q_weight = op.q_weight, k_weight = op.k_weight;
  const int query_heads = op.heads.query_heads, heads = query_heads + op.heads.kv_heads;
  const int dim = op.heads.dim;
  const float eps = op.eps, offset = op.weight_offset;
  const Rotation rotation(op, 1);
  for_each_row(launcher, op.in.rows * heads, dim, [=] WEFT_DEVICE(auto team, int64_t row) {
    const int64_t t = row / heads;
    const int head = row - t * heads, first = head * dim;
    const View weight = head < query_heads ? q_weight : k_weight;
    const float scale = weight ? inverse_rms(team, in, t, first, dim, eps) : 1;
    rotation.apply(
        team, t,
        [&](int i) { return in(t, first + i) * (weight ? scale * (offset + weight(0, i)) : 1); },
        [&](int i, float value) { out.put(t, first + i, value); });
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::RopeBackward& op) {
  const View in = op.in, grad = op.grad, q_weight = op.q_weight, k_weight = op.k_weight;
  const int64_t tokens = op.grad.rows;
  const int query_heads = op.heads.query_heads, heads = query_heads + op.heads.kv_heads;
  const int dim = op.heads.dim;
  const float eps = op.eps, offset = op.weight_offset;
  const Rotation back(op, -1);
  if (!op.q_weight) {
    return for_each_row(launcher, tokens * heads, dim, [=] WEFT_DEVICE(auto team, int64_t row) {
      const int64_t t = row / heads, first = row % heads * dim;
      back.apply(
          team, t, [&](int i) { return grad(t, first + i); },
          [&](int i, float g) { grad.put(t, first + i, g); });
    });
  }

  float* scales = scratch<float>(launcher, tokens * heads);
  for_each_row(launcher, tokens * heads, dim, [=] WEFT_DEVICE(auto team, int64_t row) {
    const float scale = inverse_rms(team, in, row / heads, row % heads * dim, dim, eps);
    if (team.leads()) scales[row] = scale;
  });
  // The weights' gradients come first, since `grad` is overwritten.
  for (const bool of_queries : {true, false}) {
    const int begin = of_queries ? 0 : query_heads, end = of_queries ? query_heads : heads;
    add_column_sums(launcher, tokens, of_queries ? op.grad_q_weight : op.grad_k_weight,
                    [=] WEFT_DEVICE(int64_t t, int64_t i) {
                      float sum = 0;
                      for (int h = begin; h < end; ++h) {
                        sum += back.feature(t, i, [&](int j) { return grad(t, h * dim + j); }) *
                               in(t, h * dim + i) * scales[t * heads + h];
                      }
                      return sum;
                    });
  }
  for_each_row(launcher, tokens * heads, dim, [=] WEFT_DEVICE(auto team, int64_t row) {
    const int64_t t = row / heads;
    const int head = row - t * heads, first = head * dim;
    const View weight = head < query_heads ? q_weight : k_weight;
    const auto grad_out = [&](int i) { return grad(t, first + i); };
    const float scale = scales[row];
    const auto gain = [&](int i) { return offset + weight(0, i); };
    const auto unit = [&](int i) { return in(t, first + i) * scale; };
    const float along =
        team.mean(dim, [&](int i) { return back.feature(t, i, grad_out) * gain(i) * unit(i); });
    back.apply(team, t, grad_out, [&](int i, float g) {
      grad.put(t, first + i, (g * gain(i) - unit(i) * along) * scale);
    });
  });
}

}  // namespace weft::kernels
