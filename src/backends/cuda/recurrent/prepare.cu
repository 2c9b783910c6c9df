// Finds what a chunk's scan needs and the state has no part in. A block takes a chunk and a run of
// heads. Its warps share the dot products of q and k, and then each makes whole triangles.

#include "backends/cuda/recurrent/chunks.cuh"

namespace weft::cuda::recurrent {
namespace {

constexpr int kWarps = kChunkSquares;
// A log decay that gives exactly zero. Lower ones are raised to it, so that sums of them stay
// small enough for their differences to be precise.
constexpr float kForget = -160;

struct Gates {
  float log_decay[kChunk], beta[kChunk];  // As in Factors.

  // `square` (i, j), times the decays between its tokens, and zero above the diagonal.
  __device__ uint4 decayed(const Square& square, int i, int j) const {
    return Square::of([&](int e) {
             const int row = kSide * i + Square::row(e), col = kSide * j + Square::col(e);
             return i > j || col <= row ? square[e] * power_of_two(log_decay[row] - log_decay[col])
                                        : 0;
           })
        .rounded();
  }
};

struct PrepareShared {
  union {
    struct {
      KeyTile q, k;
    } given;
    struct {
      Triangle<ParkedSquare> qk, kk;
    } dots;  // Of the scaled q and k.
  };
  float q_scale[kChunk], k_scale[kChunk];
  Gates gates[kWarps];
};

// Sets scales[r] = length / sqrt(dots[r, r] + eps).
__device__ void find_scales(const Square& dots, float length, float* scales) {
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    if (Square::row(e) == Square::col(e))
      scales[Square::row(e)] = length * rsqrtf(dots[e] + ops::RecurrentHeads::kNormEps);
  }
}

// A warp takes a row of squares of each triangle: a long one and a short one.
template <bool kDeltaRule>
__device__ void find_dots(PrepareShared& shared) {
  const int q_row = warp_index(), k_row = kWarps - 1 - q_row;
  auto& [q, k] = shared.given;
  Square qk[kChunkSquares], kk[kChunkSquares];
  add_dots(qk, q, k, q_row);
  if constexpr (kDeltaRule) {
    add_dots(kk, k, k, k_row);
    Square q_squared, k_squared;
#pragma unroll
    for (int n = 0; n < kKeySquares; ++n) {
      q_squared.add_product(q(q_row, n).left(), q(q_row, n).transposed_right());
      k_squared.add_product(k(q_row, n).left(), k(q_row, n).transposed_right());
    }
    find_scales(q_squared, rsqrtf(kKeyDim), shared.q_scale + kSide * q_row);
    find_scales(k_squared, 1, shared.k_scale + kSide * q_row);
  } else if (threadIdx.x < kChunk) {
    shared.q_scale[threadIdx.x] = shared.k_scale[threadIdx.x] = 1;
  }
  __syncthreads();

  const auto park = [&](const Square(&dots)[kChunkSquares], int i, const float* row_scales,
                        Triangle<ParkedSquare>& to) {
#pragma unroll
    for (int j = 0; j < kChunkSquares; ++j) {
      if (j > i) continue;
      to(i, j).put(Square::of([&](int e) {
        return dots[j][e] * row_scales[kSide * i + Square::row(e)] *
               shared.k_scale[kSide * j + Square::col(e)];
      }));
    }
  };
  park(qk, q_row, shared.q_scale, shared.dots.qk);
  if constexpr (kDeltaRule) park(kk, k_row, shared.k_scale, shared.dots.kk);
  __syncthreads();
}

// A lane takes two neighbouring tokens.
__device__ void load_gates(const Chunks& in, int chunk, int head, Gates& gates) {
  const int first = 2 * lane_index();
  float own[2], beta[2];
  int position[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {  // No load waits for another.
    const int t = min(chunk * kChunk + first + i, in.tokens - 1);
    own[i] = in.log_decay(t, head);
    beta[i] = in.beta(t, head);
    position[i] = in.positions[t];
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool exists = chunk * kChunk + first + i < in.tokens;
    own[i] *= 1.442695041F;
    own[i] = !exists ? 0 : position[i] == 0 || own[i] < kForget ? kForget : own[i];
    gates.beta[first + i] = exists ? beta[i] : 0;
  }
  const float through = running_sum(own[0] + own[1]);
  gates.log_decay[first] = through - own[1];
  gates.log_decay[first + 1] = through;
  __syncwarp();
}

__device__ void write_factors(const PrepareShared& shared, const Gates& gates, Factors& to) {
#pragma unroll
  for (int t = lane_index(); t < kChunk; t += 32) {
    const float log_decay = gates.log_decay[t], so_far = power_of_two(log_decay);
    to.read_q[t] = so_far * shared.q_scale[t];
    to.read_k[t] = so_far * shared.k_scale[t];
    to.write[t] =
        power_of_two(gates.log_decay[kChunk - 1] - log_decay) * gates.beta[t] * shared.k_scale[t];
    to.log_decay[t] = log_decay;
    to.beta[t] = gates.beta[t];
    to.q_scale[t] = shared.q_scale[t];
    to.k_scale[t] = shared.k_scale[t];
  }
}

// The inverse of I - the part of `negated` below its diagonal. It joins the inverses of blocks on
// the diagonal in pairs, from a size of 1 up. A series in powers of the matrix would be shorter,
// but its terms grow huge when keys are alike.
__device__ Square invert_square(const Square& negated) {
  const auto joining = [&](int size) {
    return Square::of([&](int e) {
      const int row = Square::row(e) / size, col = Square::col(e) / size;
      return row % 2 == 1 && col == row - 1 ? negated[e] : 0;
    });
  };
  const Square pairs = joining(1);
  Square inverse =
      Square::of([&](int e) { return Square::row(e) == Square::col(e) ? 1 : pairs[e]; });
#pragma unroll
  for (int size = 2; size < kSide; size *= 2) {
    const uint4 blocks = inverse.rounded<__half>();
    Square half_way;
    half_way.add_product<__half>(blocks, flip_quarters(joining(size).rounded<__half>()));
    inverse.add_product<__half>(half_way.rounded<__half>(), flip_quarters(blocks));
  }
  return inverse;
}

// The decays come out of the inverse as they went in, so it is found without them. Its values are
// then no larger than beta, and fp16 holds them eight times as precisely as bf16.
__device__ void write_inverse(Triangle<ParkedSquare>& kk, const Gates& gates,
                              Triangle<StoredSquare>& to) {
  const auto negated = [&](int i, int j) {
    return kk(i, j).get().times_columns(gates.beta + kSide * j) * -1;
  };
  Triangle<uint4> found;  // As right operands.
#pragma unroll
  for (int i = 0; i < kChunkSquares; ++i) {
    const Square diagonal = invert_square(negated(i, i));
    to(i, i).view().store(gates.decayed(diagonal, i, i));
    const uint4 left = diagonal.rounded<__half>();
    found(i, i) = flip_quarters(left);
    Square sums[kChunkSquares];
#pragma unroll
    for (int m = 0; m < i; ++m) {
      const uint4 below = negated(i, m).rounded<__half>();
#pragma unroll
      for (int j = 0; j <= m; ++j) sums[j].add_product<__half>(below, found(m, j));
    }
#pragma unroll
    for (int j = 0; j < i; ++j) {
      Square inverse;
      inverse.add_product<__half>(left, flip_quarters(sums[j].rounded<__half>()));
      to(i, j).view().store(gates.decayed(inverse, i, j));
      if (i + 1 < kChunkSquares) found(i, j) = flip_quarters(inverse.rounded<__half>());
    }
  }
}

template <bool kDeltaRule>
__global__ void __launch_bounds__(32 * kWarps, 4) prepare_kernel(Chunks in) {
  __shared__ PrepareShared shared;
  const int chunk = blockIdx.y;
  const HeadRun heads = in.own_heads();
  shared.given.q.start_loading<32 * kWarps>(in.q, in.tokens, chunk, heads.key_head);
  shared.given.k.start_loading<32 * kWarps>(in.k, in.tokens, chunk, heads.key_head);
  // A job is one triangle of one head. The first job's gates arrive with the tiles.
  constexpr int kJobs = kDeltaRule ? 2 : 1;
  const auto head_of = [&](int job) { return heads.first + job % heads.count; };
  Gates& gates = shared.gates[warp_index()];
  load_gates(in, chunk, head_of(warp_index()), gates);
  tiles::finish_copies();
  find_dots<kDeltaRule>(shared);

  for (int job = warp_index(); job < kJobs * heads.count; job += kWarps) {
    if (job >= kWarps) load_gates(in, chunk, head_of(job), gates);
    Prepared& to = in.prepared[in.index(chunk, head_of(job))];
    if (kDeltaRule && job >= heads.count) {
      write_inverse(shared.dots.kk, gates, to.t);
      continue;
    }
    write_factors(shared, gates, to.factors);
#pragma unroll
    for (int i = 0; i < kChunkSquares; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        const Square dots = shared.dots.qk(i, j).get().times_columns(gates.beta + kSide * j);
        to.p(i, j).view().store(gates.decayed(dots, i, j));
      }
    }
  }
}

}  // namespace

void prepare(Device& device, const Chunks& in) {
  const auto kernel = in.delta_rule ? prepare_kernel<true> : prepare_kernel<false>;
  kernel<<<in.grid(), 32 * kWarps, 0, device.stream()>>>(in);
}

}  // namespace weft::cuda::recurrent
