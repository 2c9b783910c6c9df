// The gradients of q, k, beta and the log decay, from what the scans have left. With d for a
// gradient, and dS that of the state after the chunk, they come from five products over a head's
// value columns:
//
//   dO Sᵀ, dV Sᵀ and Y dSᵀ    what q and k get by way of the state
//   dO Yᵀ and -dV Yᵀ          the gradients of P and of the matrix that T inverts
//
// A block takes a chunk and a run of heads, whose columns stream through it a strip at a time.
// Memory traffic limits it.

#include "backends/cuda/recurrent/chunks.cuh"

namespace weft::cuda::recurrent {
namespace {

constexpr int kWarps = 2 * kChunkSquares, kThreads = 32 * kWarps;
constexpr int kOwnSquares = kKeySquares / 2;
constexpr int kFewStages = 2, kManyStages = 6;

struct GradientStage {
  StateStrip state, grad_state;
  StoredSquare grad_out[kChunkSquares], y[kChunkSquares], grad_v[kChunkSquares];
};

// What the warps find of one head's gates. A pair is a token and an earlier one, and its term is
// what the earlier one's beta gets from it.
struct GateTerms {
  float as_later[2][kChunk];         // Pairs' terms times beta, and what reads the chunk's state.
  float as_earlier[kWarps][kChunk];  // Pairs' terms.
  float with_itself[kChunk];
  float leaving[2][kChunk];  // What beta gets from the state after the chunk.
  float passing[kWarps];     // S · dS
};

struct GradientShared {
  KeyTile q, k;
  // For each side: q kᵀ and k kᵀ, and their gradients over the heads so far. In the end, those are
  // rounded into `dots`.
  Triangle<StoredSquare> dots[2];
  Triangle<ParkedSquare> grad_dots[2];
  Factors factors;
  GateTerms terms;
  float along[2][2][kChunk];  // q · dq and k · dk, from each side.
};

struct Gradients {
  Matrix<Bf16> q, k;
  Matrix<float> log_decay, beta;
};

// A warp has a row of squares. The warps of side 0 have the first half of the key's columns and the
// pairs of q with k; those of side 1 have the other half, and the pairs of k with k. Their rows are
// in opposite orders, so that two warps which share a tensor core have five squares of pairs.
struct Role {
  int warp = warp_index();
  int side = warp / kChunkSquares;
  int i = side == 0 ? warp : kWarps - 1 - warp;

  __device__ int token(int e) const { return kSide * i + Square::row(e); }
  __device__ int key_square(int n) const { return kOwnSquares * side + n; }
};

using KeyRows = Square[kOwnSquares];

struct Products {
  KeyRows by_read_q, by_read_k, by_write;
  Square pairs[kChunkSquares];
  float passing = 0;
};

// It brings the rest of a head's row into the L2 cache, since memory is slow in pieces of 32 bytes.
__device__ void start_copy_ahead(const uint4& to, const Bf16* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(&to))),
               "l"(from), "r"(exists ? 16 : 0)
               : "memory");
}

__device__ void end_stage() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until the oldest of the stages in flight has arrived.
__device__ void await_stage(int stages) {
  if (stages == kManyStages) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kManyStages - 2) : "memory");
  } else {
    asm volatile("cp.async.wait_group %0;" ::"n"(kFewStages - 2) : "memory");
  }
  __syncthreads();
}

// `strip` counts through all the heads of a chunk.
template <bool kDeltaRule>
__device__ void start_loading(GradientStage& stage, const Chunks& in, const Scanned& from,
                              int strip) {
  const int64_t index = in.index(blockIdx.y, 0) * in.strips + strip;
  const auto copy_state = [](StateStrip& to, const StateStrip& source) {
    tiles::start_copy<16>(reinterpret_cast<uint4*>(&to) + threadIdx.x,
                          reinterpret_cast<const uint4*>(&source) + threadIdx.x, true);
  };
  copy_state(stage.state, from.states[index]);
  copy_state(stage.grad_state, from.grad_states[index]);

  const int row = threadIdx.x / 2 % kChunk, run = threadIdx.x % 2, t = blockIdx.y * kChunk + row;
  const auto copy_tokens = [&](StoredSquare* to, const Matrix<Bf16>& source) {
    start_copy_ahead(to[row / kSide].runs[run][row % kSide],
                     &source(min(t, in.tokens - 1), kSide * strip + 8 * run), t < in.tokens);
  };
  if (threadIdx.x >= 2 * kChunk) return copy_tokens(stage.y, from.y);
  copy_tokens(stage.grad_out, from.grad_out);
  if (kDeltaRule) copy_tokens(stage.grad_v, from.grad_v);
}

template <bool kDeltaRule>
__device__ void add_products(Products& sums, GradientStage& stage, const Role& own) {
  const uint4 grad_out = stage.grad_out[own.i].view().left(), y = stage.y[own.i].view().left();
  const uint4 grad_v = kDeltaRule ? stage.grad_v[own.i].view().left() : uint4{};
#pragma unroll
  for (int n = 0; n < kOwnSquares; ++n) {
    const uint4 state = stage.state.squares[own.key_square(n)].view().right();
    sums.by_read_q[n].add_product(grad_out, state);
    if (kDeltaRule) sums.by_read_k[n].add_product(grad_v, state);
    sums.by_write[n].add_product(y, stage.grad_state.squares[own.key_square(n)].view().right());
  }
  const uint4 later = own.side == 0 ? grad_out : grad_v;
#pragma unroll
  for (int j = 0; j < kChunkSquares; ++j) {
    if (j <= own.i && (kDeltaRule || own.side == 0))
      sums.pairs[j].add_product(later, stage.y[j].view().transposed_right());
  }
  const Square state = Square::widened(reinterpret_cast<uint4*>(&stage.state)[threadIdx.x]);
  const Square grad = Square::widened(reinterpret_cast<uint4*>(&stage.grad_state)[threadIdx.x]);
#pragma unroll
  for (int e = 0; e < 8; ++e) sums.passing += state[e] * grad[e];
}

// Adds a head's products to the gradients of q, k and their dots, and writes its GateTerms.
template <bool kDeltaRule>
__device__ void finish_head(const Products& sums, GradientShared& shared, const Role& own,
                            KeyRows& grad_q, KeyRows& grad_k) {
  const Factors& factors = shared.factors;
  GateTerms& terms = shared.terms;
  float as_later[2] = {}, leaving[2] = {};
#pragma unroll
  for (int n = 0; n < kOwnSquares; ++n) {
    const Square q = Square::widened(shared.q(own.i, own.key_square(n)).left());
    const Square k = Square::widened(shared.k(own.i, own.key_square(n)).left());
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int t = own.token(e);
      const float of_q = factors.read_q[t] * sums.by_read_q[n][e];
      const float of_k = kDeltaRule ? -factors.read_k[t] * sums.by_read_k[n][e] : 0;
      grad_q[n][e] += of_q;
      grad_k[n][e] += of_k + factors.write[t] * sums.by_write[n][e];
      as_later[Square::half(e)] += q[e] * of_q + k[e] * of_k;
      leaving[Square::half(e)] += k[e] * sums.by_write[n][e];
    }
  }

#pragma unroll
  for (int j = 0; j < kChunkSquares; ++j) {
    float as_earlier[4] = {};
    if (j <= own.i && (kDeltaRule || own.side == 0)) {
      const Square dots = Square::widened(shared.dots[own.side](own.i, j).view().left());
      Square grad_dots = shared.grad_dots[own.side](own.i, j).get();
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int t = own.token(e), earlier = kSide * j + Square::col(e);
        const float scale = own.side == 0 ? factors.q_scale[t] : -factors.k_scale[t];
        const float decay = power_of_two(factors.log_decay[t] - factors.log_decay[earlier]);
        const float grad = earlier + own.side <= t
                               ? sums.pairs[j][e] * decay * scale * factors.k_scale[earlier]
                               : 0;
        grad_dots[e] += grad * factors.beta[earlier];
        // A token's term with itself has no decay in it, and would drown those of a strong one.
        if (earlier == t && own.side == 0) terms.with_itself[t] = grad * dots[e];
        const float term = earlier < t ? grad * dots[e] : 0;
        as_later[Square::half(e)] += term * factors.beta[earlier];
        as_earlier[e / 4 * 2 + e % 2] += term;
      }
      shared.grad_dots[own.side](own.i, j).put(grad_dots);
#pragma unroll
      for (float& sum : as_earlier) {
#pragma unroll
        for (int apart = 4; apart < 32; apart *= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
      }
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (lane_index() < 4)
        terms.as_earlier[own.warp][kSide * j + Square::col(c / 2 * 4 + c % 2)] = as_earlier[c];
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float later = tiles::across_quad(as_later[half]),
                left = tiles::across_quad(leaving[half]);
    if (lane_index() % 4 != 0) continue;
    terms.as_later[own.side][own.token(2 * half)] = later;
    terms.leaving[own.side][own.token(2 * half)] = left;
  }
  const float passing = across_warp(sums.passing);
  if (lane_index() == 0) terms.passing[own.warp] = passing;
}

// By one warp. A token's log decay gets every term that crosses from before the token to it or
// past it.
__device__ void write_gate_gradients(const Chunks& in, const GradientShared& shared, int head,
                                     const Gradients& to) {
  const Factors& factors = shared.factors;
  const GateTerms& terms = shared.terms;
  const auto as_earlier = [&](int t) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += terms.as_earlier[warp][t];
    return sum;
  };
  float grad_beta[2], ending[2], leaving[2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int t = 2 * lane_index() + n;
    const float pairs = as_earlier(t);
    const float left = (terms.leaving[0][t] + terms.leaving[1][t]) * factors.k_scale[t] *
                       power_of_two(factors.log_decay[kChunk - 1] - factors.log_decay[t]);
    grad_beta[n] = pairs + terms.with_itself[t] + left;
    ending[n] = terms.as_later[0][t] + terms.as_later[1][t] - factors.beta[t] * pairs;
    leaving[n] = factors.beta[t] * left;
  }
  const auto mirrored = [](float value) { return __shfl_xor_sync(kAllLanes, value, 31); };
  const auto sum_before = [](float value) {
    const float earlier = __shfl_up_sync(kAllLanes, value, 1);
    return running_sum(lane_index() > 0 ? earlier : 0);
  };
  const float passing = across_warp(lane_index() < kWarps ? terms.passing[lane_index()] : 0);
  const float of_both = factors.chunk_decay() * passing + sum_before(leaving[0] + leaving[1]) +
                        mirrored(sum_before(mirrored(ending[0] + ending[1]))) + ending[1];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    const int t = blockIdx.y * kChunk + 2 * lane_index() + n;
    if (t >= in.tokens) continue;
    to.beta(t, head) = grad_beta[n];
    to.log_decay(t, head) = in.positions[t] == 0 ? 0 : of_both + (n == 0 ? ending[0] : leaving[0]);
  }
}

// Adds what q and k get from their dots.
template <bool kDeltaRule>
__device__ void add_from_dots(GradientShared& shared, const Role& own, KeyRows& grad_q,
                              KeyRows& grad_k) {
  for (int j = 0; j <= own.i; ++j)
    shared.dots[own.side](own.i, j).view().store(
        shared.grad_dots[own.side](own.i, j).get().rounded());
  __syncthreads();
  const auto add = [&](KeyRows& sums, uint4 left, KeyTile& keys, int j) {
#pragma unroll
    for (int n = 0; n < kOwnSquares; ++n)
      sums[n].add_product(left, keys(j, own.key_square(n)).right());
  };
  auto& [of_qk, of_kk] = shared.dots;
  for (int j = 0; j <= own.i; ++j) {
    add(grad_q, of_qk(own.i, j).view().left(), shared.k, j);
    if (kDeltaRule) add(grad_k, of_kk(own.i, j).view().left(), shared.k, j);
  }
  for (int j = own.i; j < kChunkSquares; ++j) {
    add(grad_k, of_qk(j, own.i).view().transposed_left(), shared.q, j);
    if (kDeltaRule) add(grad_k, of_kk(j, own.i).view().transposed_left(), shared.k, j);
  }
}

// Stores the gradient of x, which is q or k, by way of x's own tile. The whole block calls it. The
// length of a normalized x doesn't matter, so the gradient's part along x is taken out first.
template <bool kNormalized>
__device__ void store_gradient(const Chunks& in, const HeadRun& heads, const Role& own,
                               const KeyRows& grad, KeyTile& x, const float* scales, float length,
                               float (&along)[2][kChunk], const Matrix<Bf16>& to) {
  KeyRows given;
  if constexpr (kNormalized) {
    float dot[2] = {};
#pragma unroll
    for (int n = 0; n < kOwnSquares; ++n) {
      given[n] = Square::widened(x(own.i, own.key_square(n)).left());
#pragma unroll
      for (int e = 0; e < 8; ++e) dot[Square::half(e)] += given[n][e] * grad[n][e];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = tiles::across_quad(dot[half]);
      if (lane_index() % 4 == 0) along[own.side][own.token(2 * half)] = sum;
    }
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kOwnSquares; ++n) {
    const Square result = Square::of([&](int e) {
      if (!kNormalized) return grad[n][e];
      const int t = own.token(e);
      const float unit = scales[t] * (1 / length);
      return grad[n][e] - given[n][e] * ((along[0][t] + along[1][t]) * unit * unit);
    });
    x(own.i, own.key_square(n)).store(result.rounded());
  }
  __syncwarp();
  constexpr int kRuns = 2 * kOwnSquares;
#pragma unroll
  for (int first = 0; first < kSide; first += 32 / kRuns) {
    const int row = kSide * own.i + first + lane_index() / kRuns, t = blockIdx.y * kChunk + row;
    const int run = kRuns * own.side + lane_index() % kRuns;
    if (t >= in.tokens) continue;
    reinterpret_cast<uint4&>(to(heads.part * in.tokens + t, heads.key_head * kKeyDim + 8 * run)) =
        x.runs[row][run];
  }
}

template <bool kDeltaRule>
__global__ void __launch_bounds__(kThreads, 1)
    gradients_kernel(Chunks in, Scanned from, Gradients to, int stages) {
  extern __shared__ uint4 gradient_memory[];
  GradientShared& shared = *reinterpret_cast<GradientShared*>(gradient_memory);
  auto* ring = reinterpret_cast<GradientStage*>(&shared + 1);
  const HeadRun heads = in.own_heads();
  const Role own;

  shared.q.start_loading<kThreads>(in.q, in.tokens, blockIdx.y, heads.key_head);
  shared.k.start_loading<kThreads>(in.k, in.tokens, blockIdx.y, heads.key_head);
  int next_strip = heads.first * in.strips;
  const int end = next_strip + heads.count * in.strips;
  const auto load_next = [&](int stage) {
    if (next_strip < end) start_loading<kDeltaRule>(ring[stage], in, from, next_strip++);
    end_stage();
  };
  for (int stage = 0; stage + 1 < stages; ++stage) load_next(stage);
  await_stage(stages);

  Square dots[kChunkSquares];
  if (kDeltaRule || own.side == 0)
    add_dots(dots, own.side == 0 ? shared.q : shared.k, shared.k, own.i);
#pragma unroll
  for (int j = 0; j < kChunkSquares; ++j) {
    if (j > own.i) continue;
    shared.dots[own.side](own.i, j).view().store(dots[j].rounded());
    shared.grad_dots[own.side](own.i, j).put({});
  }

  KeyRows grad_q, grad_k;
  int stage = 0;
  for (int head = heads.first; head < heads.first + heads.count; ++head) {
    // The last head's factors may still be in use, so these wait in registers.
    constexpr int kCarriers = sizeof(Factors) / sizeof(float2);
    const Factors& factors = in.prepared[in.index(blockIdx.y, head)].factors;
    const float2 carried = reinterpret_cast<const float2*>(&factors)[threadIdx.x % kCarriers];
    Products sums;
    for (int strip = 0; strip < in.strips; ++strip) {
      if (strip == in.strips - 1 && threadIdx.x < kCarriers)
        reinterpret_cast<float2*>(&shared.factors)[threadIdx.x] = carried;
      await_stage(stages);
      load_next(stage == 0 ? stages - 1 : stage - 1);
      add_products<kDeltaRule>(sums, ring[stage], own);
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    finish_head<kDeltaRule>(sums, shared, own, grad_q, grad_k);
    __syncthreads();
    if (own.warp == 0) write_gate_gradients(in, shared, head, to);
  }

  add_from_dots<kDeltaRule>(shared, own, grad_q, grad_k);
  store_gradient<kDeltaRule>(in, heads, own, grad_q, shared.q, shared.factors.q_scale,
                             rsqrtf(kKeyDim), shared.along[0], to.q);
  store_gradient<kDeltaRule>(in, heads, own, grad_k, shared.k, shared.factors.k_scale, 1,
                             shared.along[1], to.k);
}

constexpr int64_t shared_bytes(int stages) {
  return sizeof(GradientShared) + stages * sizeof(GradientStage);
}
static_assert(shared_bytes(kFewStages) <= 99 * 1024, "sm_86, sm_89 and sm_120 have no more");

}  // namespace

void find_gradients(Device& device, const Chunks& in, const Scanned& scanned, const Tensor& grad_q,
                    const Tensor& grad_k, const Tensor& grad_log_decay, const Tensor& grad_beta) {
  const auto kernel = in.delta_rule ? gradients_kernel<true> : gradients_kernel<false>;
  const int stages =
      shared_bytes(kManyStages) <= device.generation().shared_memory ? kManyStages : kFewStages;
  allow_shared(device, kernel, shared_bytes(stages));
  kernel<<<in.grid(), kThreads, shared_bytes(stages), device.stream()>>>(
      in, scanned, Gradients{grad_q, grad_k, grad_log_decay, grad_beta}, stages);
}

}  // namespace weft::cuda::recurrent
