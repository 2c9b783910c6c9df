#pragma once

// The recurrences of gated DeltaNet and Mamba-2. Each value head has an fp32 state S, [key_dim,
// value_dim], which is zero where a token's position is 0. A token does
//
//   S *= exp(log_decay);  S += beta k yᵀ;  out = Sᵀ q
//
// In Mamba-2, y is v. Under the delta rule, y is v - Sᵀ k, the part of v that S doesn't predict; k
// is scaled to unit length, and q to a length of key_dim^-1/2. No kernel divides by a decay.

#include "kernels/launch.h"
#include "kernels/strip.h"
#include "ops/attention.h"

namespace weft::ops {

struct RecurrentHeads {
  static constexpr int64_t kMostDim = kernels::kMostStripDepth;
  static constexpr float kNormEps = 1e-6F;  // Added to the squared length of q and of k.

  int64_t key_heads = 0;    // Divides `value_heads`.
  int64_t value_heads = 0;  // Value head h reads q and k of head h / group().
  int64_t key_dim = 0, value_dim = 0;
  bool delta_rule = false;

  WEFT_SCALAR int64_t group() const { return value_heads / key_heads; }
  WEFT_SCALAR int64_t key_width() const { return key_heads * key_dim; }
  WEFT_SCALAR int64_t value_width() const { return value_heads * value_dim; }
  WEFT_SCALAR int64_t state_size() const { return value_width() * key_dim; }  // Of all heads.
  // Of one token's forward pass, which writes the state once and reads it once or twice.
  double flops() const { return 2.0 * (delta_rule ? 3 : 2) * static_cast<double>(state_size()); }
  bool operator==(const RecurrentHeads&) const = default;
};

// What the forward and the backward both read.
struct Recurrence {
  static constexpr int64_t kChunk = 64;  // The tokens that a tensor-core kernel takes at a time.
  // What such a kernel prepares for each chunk and head: two triangles, and the decays.
  static constexpr int64_t kChunkFloats = 3072;
  static constexpr int64_t kAnchorSpacing = 256;  // See scan_columns_backward.

  RecurrentHeads heads;
  Sequences sequences;
  Tensor positions;        // int32 [1, tokens]
  Tensor q, k;             // [tokens, key_width]
  Tensor v;                // [tokens, value_width]
  Tensor log_decay, beta;  // fp32 [tokens, value_heads]

  std::vector<Argument> arguments_with(std::initializer_list<Argument> others) {
    require(std::max(heads.key_dim, heads.value_dim) <= RecurrentHeads::kMostDim,
            "linear_attention: the heads are too wide");
    std::vector<Argument> all = {
        indices("starts", sequences.starts, sequences.count() + 1),
        indices("positions", positions, q.rows),
        head_rows("q", q, kRead, q, heads.key_width()),
        head_rows("k", k, kRead, q, heads.key_width()),
        head_rows("v", v, kRead, q, heads.value_width()),
        strided(shaped("log_decay", log_decay, kRead, kF32, q.rows, heads.value_heads)),
        strided(like("beta", beta, kRead, log_decay))};
    all.insert(all.end(), others);
    return all;
  }
  double flops() const { return heads.flops() * static_cast<double>(q.rows); }
};

struct LinearAttention {
  Recurrence in;
  Tensor out;        // Like v.
  Tensor workspace;  // fp32 [1, workspace_size()]
  // For generation, and together. A sequence belongs to the slot of its first token. It goes on
  // from that slot's state, unless it begins at position 0, and leaves its last state there.
  Tensor slots;   // int32 [1, tokens]
  Tensor states;  // fp32 [slots, state_size()]: a row is [value_heads, key_dim, value_dim].

  static int64_t workspace_size(const RecurrentHeads& heads, int64_t tokens) {
    return ceil_div(tokens, Recurrence::kChunk) * heads.value_heads * Recurrence::kChunkFloats;
  }

  // The same for some of the sequences alone. Their `starts` don't begin at 0.
  LinearAttention part(int64_t first, int64_t count) const {
    const Sequences own{in.sequences.starts.slice_cols(first, count + 1),
                        in.sequences.host.subspan(first, count + 1)};
    const int64_t begin = own.host[0], tokens = own.host[count] - begin;
    const auto rows = [&](const Tensor& all) { return all.slice_rows(begin, tokens); };
    return {{in.heads, own, in.positions.slice_cols(begin, tokens), rows(in.q), rows(in.k),
             rows(in.v), rows(in.log_decay), rows(in.beta)},
            rows(out),
            workspace,
            slots.slice_cols(begin, tokens),
            states};
  }

  Signature signature() {
    return {
        "linear_attention",
        in.arguments_with(
            {shaped("workspace", workspace, kPrivate, kF32, 1, workspace_size(in.heads, in.q.rows)),
             optional(indices("slots", slots, in.q.rows), present(states)),
             optional(shaped("states", states, kUpdate, kF32, states.rows, in.heads.state_size()),
                      present(slots)),
             strided(like("out", out, kWrite, in.v))}),
        in.flops()};
  }
};

// It needs nothing from the forward, and computes the states again.
struct LinearAttentionBackward {
  Recurrence in;
  Tensor grad_out;
  Tensor grad_q, grad_k, grad_v, grad_log_decay, grad_beta;
  Tensor workspace;  // fp32 [1, workspace_size()]

  // A tensor-core kernel keeps each chunk's y, state and state's gradient in bf16. The portable
  // kernel's needs are those of kernels::RecurrentRoom.
  static int64_t workspace_size(const RecurrentHeads& heads, int64_t tokens) {
    const int64_t values = heads.value_width(), state = heads.state_size();
    const int64_t chunked =
        LinearAttention::workspace_size(heads, tokens) +
        ceil_div(tokens, Recurrence::kChunk) * (Recurrence::kChunk / 2 * values + state);
    const int64_t portable =
        tokens * (3 * heads.key_heads + 2 * values + std::max(values, 2 * heads.key_width())) +
        ceil_div(tokens, Recurrence::kAnchorSpacing) * state;
    return std::max(chunked, portable);
  }

  Signature signature() {
    return {
        "linear_attention_backward",
        in.arguments_with(
            {shaped("workspace", workspace, kPrivate, kF32, 1, workspace_size(in.heads, in.q.rows)),
             strided(like("grad_out", grad_out, kRead, in.v)),
             strided(like("grad_log_decay", grad_log_decay, kWrite, in.log_decay)),
             strided(like("grad_beta", grad_beta, kWrite, in.beta)),
             strided(like("grad_q", grad_q, kWrite, in.q)),
             strided(like("grad_k", grad_k, kWrite, in.k)),
             strided(like("grad_v", grad_v, kWrite, in.v))}),
        2 * in.flops()};
  }
};

}  // namespace weft::ops

// The portable kernels go token by token. The columns of a state don't affect each other, so a
// thread takes a strip of them down a whole sequence. Once y and its gradient are known, the same
// is true of the rows, which give the gradients of q and k. So no state is kept for the backward.
namespace weft::kernels {

// Cuts a workspace into fp32 matrices.
class RecurrentRoom {
 public:
  explicit RecurrentRoom(const Tensor& workspace) : workspace_(workspace) {}
  Tensor take(int64_t rows, int64_t cols) {
    used_ += rows * cols;
    return workspace_.slice_cols(used_ - rows * cols, rows * cols).reshape(rows, cols);
  }

 private:
  Tensor workspace_;
  int64_t used_ = 0;
};

struct RecurrenceView {
  ops::RecurrentHeads heads;
  TypedView<int32_t> starts, positions;
  View q, k, v;
  TypedView<float> log_decay, beta;
  TypedView<float> scales;  // [tokens, 3 * key_heads]

  // What multiplies q and k of a token's key head, and their dot product after that.
  WEFT_SCALAR float& q_scale(int64_t t, int64_t head) const { return scales(t, 3 * head); }
  WEFT_SCALAR float& k_scale(int64_t t, int64_t head) const { return scales(t, 3 * head + 1); }
  WEFT_SCALAR float& q_dot_k(int64_t t, int64_t head) const { return scales(t, 3 * head + 2); }
  WEFT_SCALAR float decay(int64_t t, int64_t head) const { return expf(log_decay(t, head)); }
};

template <class Launcher>
RecurrenceView view_with_scales(Launcher& launcher, const ops::Recurrence& op,
                                RecurrentRoom& room) {
  const RecurrenceView in{op.heads,
                          op.sequences.starts,
                          op.positions,
                          op.q,
                          op.k,
                          op.v,
                          op.log_decay,
                          op.beta,
                          room.take(op.q.rows, 3 * op.heads.key_heads)};
  for_each_element(launcher, op.q.rows, op.heads.key_heads, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    const int64_t dim = in.heads.key_dim;
    float qq = ops::RecurrentHeads::kNormEps, kk = qq, qk = 0;
    for (int64_t i = h * dim; i < (h + 1) * dim; ++i) {
      const float q = in.q(t, i), k = in.k(t, i);
      qq += q * q;
      kk += k * k;
      qk += q * k;
    }
    in.q_scale(t, h) = in.heads.delta_rule ? 1 / sqrtf(qq * static_cast<float>(dim)) : 1;
    in.k_scale(t, h) = in.heads.delta_rule ? 1 / sqrtf(kk) : 1;
    in.q_dot_k(t, h) = qk * in.q_scale(t, h) * in.k_scale(t, h);
  });
  return in;
}

// One thread's share of a scan: N of the `dim` columns of one head, in one sequence.
template <int N>
struct ScanShare : Columns<N> {
  int64_t head, begin, end;

  WEFT_SCALAR ScanShare(const RecurrenceView& in, int64_t heads, int64_t dim, int64_t row,
                        int64_t col)
      : Columns<N>(row % heads * dim + col, dim - col),
        head(row % heads),
        begin(in.starts[row / heads] - in.starts[0]),
        end(in.starts[row / heads + 1] - in.starts[0]) {}
};

template <bool kKeepsStates, class Launcher>
void scan_columns(Launcher& launcher, const ops::LinearAttention& op, const RecurrenceView& in) {
  constexpr int N = Launcher::kStrip;
  const View out = op.out, states = op.states;
  const TypedView<int32_t> slots = op.slots;
  const int64_t heads = in.heads.value_heads, dim = in.heads.value_dim, depth = in.heads.key_dim;
  launcher.for_each_strip(
      op.in.sequences.count() * heads, dim, [=] WEFT_DEVICE(int64_t row, int64_t col) {
        const ScanShare<N> own(in, heads, dim, row, col);
        const int64_t key_head = own.head / in.heads.group(), keys = key_head * depth;
        const auto kept = [&](int64_t i) {
          return Columns<N>((own.head * depth + i) * dim + col, dim - col);
        };
        Strip<N> state(depth);
        if (kKeepsStates && in.positions[own.begin] > 0) {
          for (int i = 0; i < depth; ++i) state[i] = kept(i).load(states, slots[own.begin]);
        }
        for (int64_t t = own.begin; t < own.end; ++t) {
          const float decay = in.decay(t, own.head), k_scale = in.k_scale(t, key_head);
          Floats<N> y = own.load(in.v, t);
          if (in.heads.delta_rule) y += state.read(in.k, t, keys) * (-decay * k_scale);
          state.write(decay, in.k, t, keys, y * (in.beta(t, own.head) * k_scale));
          own.store(out, t, state.read(in.q, t, keys) * in.q_scale(t, key_head));
        }
        if (kKeepsStates) {
          for (int i = 0; i < depth; ++i) kept(i).store(states, slots[own.begin], state[i]);
        }
      });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::LinearAttention& op) {
  RecurrentRoom room(op.workspace);
  const RecurrenceView in = view_with_scales(launcher, op.in, room);
  if (op.states) return scan_columns<true>(launcher, op, in);
  scan_columns<false>(launcher, op, in);
}

// What the backward's scans hand on, each fp32 [tokens, value_width]. u is beta y.
struct RecurrentGradients {
  View y, grad_u;
};

// Gives y and the gradients of v, beta and the log decay.
//
// A log decay's gradient is the inner product of the decayed state and its gradient, which a scan
// never has at once. Its change from a token to the next needs only what both give when they are
// read, so the scan adds up those changes. A few states, the anchors, keep that sum from drifting.
template <class Launcher>
void scan_columns_backward(Launcher& launcher, const ops::LinearAttentionBackward& op,
                           const RecurrenceView& in, const RecurrentGradients& found,
                           RecurrentRoom room) {
  constexpr int N = Launcher::kStrip;
  constexpr int64_t kSpacing = ops::Recurrence::kAnchorSpacing;
  const int64_t heads = in.heads.value_heads, dim = in.heads.value_dim, depth = in.heads.key_dim;
  const int64_t tokens = op.in.q.rows;
  const View grad_out = op.grad_out, grad_v = op.grad_v;
  const View decay_terms = room.take(tokens, heads * dim);
  const View anchors = room.take(ceil_div(tokens, kSpacing) * depth, heads * dim);
  launcher.for_each_strip(
      op.in.sequences.count() * heads, dim, [=] WEFT_DEVICE(int64_t row, int64_t col) {
        const ScanShare<N> own(in, heads, dim, row, col);
        const int64_t key_head = own.head / in.heads.group(), keys = key_head * depth;
        Strip<N> state(depth);
        for (int64_t t = own.begin; t < own.end; ++t) {
          const float decay = in.decay(t, own.head), k_scale = in.k_scale(t, key_head);
          for (int i = 0; t % kSpacing == 0 && i < depth; ++i)
            own.store(anchors, t / kSpacing * depth + i, state[i] * decay);
          Floats<N> erased = {};
          if (in.heads.delta_rule) erased = state.read(in.k, t, keys) * (-decay * k_scale);
          own.store(found.y, t, erased);  // The scan back needs it before v is added.
          own.store(decay_terms, t, state.read(in.q, t, keys) * (decay * in.q_scale(t, key_head)));
          erased += own.load(in.v, t);
          state.write(decay, in.k, t, keys, erased * (in.beta(t, own.head) * k_scale));
        }

        Strip<N>& grad_state = state;
        grad_state.clear();
        Floats<N> grad_decay = {};
        float next_decay = 0;
        for (int64_t t = own.end - 1; t >= own.begin; --t) {
          const float beta = in.beta(t, own.head), k_scale = in.k_scale(t, key_head);
          const Floats<N> grad = own.load(grad_out, t), erased = own.load(found.y, t);
          const Floats<N> from_later = grad_state.read(in.k, t, keys) * (next_decay * k_scale);
          Floats<N> y = own.load(in.v, t), grad_u = grad * in.q_dot_k(t, key_head);
          y += erased;
          grad_u += from_later;
          grad_state.write(next_decay, in.q, t, keys, grad * in.q_scale(t, key_head));
          if (in.heads.delta_rule) grad_state.write(1, in.k, t, keys, grad_u * (-beta * k_scale));
          next_decay = in.decay(t, own.head);

          grad_decay += own.load(decay_terms, t) * grad;
          grad_decay += erased * grad_u * beta;
          grad_decay += from_later * y * -beta;
          if (t % kSpacing == 0 || t == own.begin) grad_decay = {};
          for (int i = 0; t % kSpacing == 0 && i < depth; ++i)
            grad_decay += own.load(anchors, t / kSpacing * depth + i) * grad_state[i];
          own.store(decay_terms, t, grad_decay);
          own.store(found.y, t, y);
          own.store(found.grad_u, t, grad_u);
          own.store(grad_v, t, grad_u * beta);
        }
      });

  const TypedView<float> grad_log_decay = op.grad_log_decay, grad_beta = op.grad_beta;
  for_each_element(launcher, tokens, heads, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    float of_decay = 0, of_beta = 0;
    for (int64_t c = h * dim; c < (h + 1) * dim; ++c) {
      of_decay += decay_terms(t, c);
      of_beta += found.y(t, c) * found.grad_u(t, c);
    }
    grad_log_decay(t, h) = of_decay;
    grad_beta(t, h) = of_beta;
  });
}

// Gives the gradients of q and k. A thread has a strip of the transposed state, and takes the value
// heads of its key head in turn.
template <class Launcher>
void scan_rows_backward(Launcher& launcher, const ops::LinearAttentionBackward& op,
                        const RecurrenceView& in, const RecurrentGradients& found,
                        RecurrentRoom room) {
  constexpr int N = Launcher::kStrip;
  const int64_t heads = in.heads.key_heads, dim = in.heads.key_dim, depth = in.heads.value_dim;
  const int64_t tokens = op.in.q.rows, group = in.heads.group();
  const View grad_out = op.grad_out, grad_q = op.grad_q, grad_k = op.grad_k;
  // The gradients of the scaled q and k.
  const View of_q = room.take(tokens, heads * dim), of_k = room.take(tokens, heads * dim);
  launcher.for_each_strip(
      op.in.sequences.count() * heads, dim, [=] WEFT_DEVICE(int64_t row, int64_t col) {
        const ScanShare<N> own(in, heads, dim, row, col);
        const auto add = [&](const View& sums, int64_t t, Floats<N> term) {
          own.store(sums, t, term += own.load(sums, t));
        };
        for (int64_t t = own.begin; t < own.end; ++t) {
          own.store(of_q, t, {});
          own.store(of_k, t, {});
        }
        for (int64_t h = own.head * group; h < (own.head + 1) * group; ++h) {
          const int64_t values = h * depth;
          Strip<N> state(depth);
          for (int64_t t = own.begin; t < own.end; ++t) {
            const float decay = in.decay(t, h), beta = in.beta(t, h);
            if (in.heads.delta_rule)
              add(of_k, t, state.read(found.grad_u, t, values) * (-decay * beta));
            state.write(decay, found.y, t, values,
                        own.load(in.k, t) * (beta * in.k_scale(t, own.head)));
            add(of_q, t, state.read(grad_out, t, values));
          }

          Strip<N>& grad_state = state;
          grad_state.clear();
          float next_decay = 0;
          for (int64_t t = own.end - 1; t >= own.begin; --t) {
            const float beta = in.beta(t, h);
            grad_state.write(next_decay, grad_out, t, values,
                             own.load(in.q, t) * in.q_scale(t, own.head));
            add(of_k, t, grad_state.read(found.y, t, values) * beta);
            if (in.heads.delta_rule) {
              grad_state.write(1, found.grad_u, t, values,
                               own.load(in.k, t) * (-beta * in.k_scale(t, own.head)));
            }
            next_decay = in.decay(t, h);
          }
        }
      });

  for_each_element(launcher, tokens, heads, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    // A vector's length doesn't matter if it is normalized, so that part of its gradient goes.
    const auto unscale = [&](const View& x, const View& of_scaled, float scale, float squared,
                             const View& grad) {
      float along = 0;
      for (int64_t i = h * dim; in.heads.delta_rule && i < (h + 1) * dim; ++i)
        along += x(t, i) * of_scaled(t, i);
      for (int64_t i = h * dim; i < (h + 1) * dim; ++i)
        grad.put(t, i, scale * (of_scaled(t, i) - x(t, i) * along * squared));
    };
    const float q_scale = in.q_scale(t, h), k_scale = in.k_scale(t, h);
    unscale(in.q, of_q, q_scale, q_scale * q_scale * static_cast<float>(dim), grad_q);
    unscale(in.k, of_k, k_scale, k_scale * k_scale, grad_k);
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::LinearAttentionBackward& op) {
  RecurrentRoom room(op.workspace);
  const RecurrenceView in = view_with_scales(launcher, op.in, room);
  const RecurrentGradients found{room.take(op.in.v.rows, op.in.v.cols),
                                 room.take(op.in.v.rows, op.in.v.cols)};
  scan_columns_backward(launcher, op, in, found, room);  // The two share the rest of the room.
  scan_rows_backward(launcher, op, in, found, room);
}

}  // namespace weft::kernels
