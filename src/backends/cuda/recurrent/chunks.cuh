#pragma once

// Linear attention on tensor cores. The flat run of tokens is cut into chunks of 64, whatever the
// sequences. For one chunk and value head, with S the state before it,
//
//   Y = T (V - read_k ∘ K S)         under the delta rule, and otherwise Y = V
//   O = read_q ∘ Q S + P Y
//   S = decay S + Kᵀ (write ∘ Y)
//
// where ∘ scales rows. With D[i, j] the decay from token j to token i, the lower triangles are
//
//   P[i, j] = D[i, j] beta[j] q[i] · k[j]
//   T = the inverse of the matrix with ones on its diagonal, and D[i, j] beta[j] k[i] · k[j] below
//
// Q and K stay as they are given, and their scales go into those factors. A sequence's first token
// has a decay of exactly zero, which is all that keeps sequences apart.
//
// prepare.cu finds T, P and the factors of all chunks at once, scan.cu carries S from chunk to
// chunk, and gradients.cu, again for all chunks at once, finishes the backward pass.

#include "backends/cuda/recurrent/squares.cuh"

namespace weft::cuda::recurrent {

constexpr int kChunk = ops::Recurrence::kChunk, kKeyDim = 128;
constexpr int kChunkSquares = kChunk / kSide, kKeySquares = kKeyDim / kSide;

// The bare instruction, which gives exactly zero below -126.
__device__ inline float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// In one instruction. The compiler would otherwise add up 64-bit offsets, in four.
template <class T>
__device__ T* rows_below(T* first, int rows, int stride) {
  T* result;
  asm("mad.wide.s32 %0, %1, %2, %3;"
      : "=l"(result)
      : "r"(stride), "r"(rows * int{sizeof(T)}), "l"(first));
  __builtin_assume(__isGlobal(result));
  return result;
}

// The sum over this lane and those before it.
__device__ inline float running_sum(float value) {
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, value, apart);
    if (lane_index() >= apart) value += earlier;
  }
  return value;
}

// The squares of a [kChunk, kChunk] matrix on and below its diagonal.
template <class T>
struct Triangle {
  T squares[kChunkSquares * (kChunkSquares + 1) / 2];

  __device__ T& operator()(int i, int j) { return squares[i * (i + 1) / 2 + j]; }
};

// One value for each token of a chunk.
struct alignas(16) Factors {
  float read_q[kChunk], read_k[kChunk], write[kChunk];
  float log_decay[kChunk];  // To the base 2, from before the chunk through this token.
  float beta[kChunk], q_scale[kChunk], k_scale[kChunk];

  __device__ float chunk_decay() const { return power_of_two(log_decay[kChunk - 1]); }
};

// Of one chunk and value head.
struct Prepared {
  Factors factors;
  Triangle<StoredSquare> p, t;
};
static_assert(sizeof(Prepared) <= ops::Recurrence::kChunkFloats * sizeof(float));

// kSide columns of a state, transposed: [kSide, kKeyDim].
struct StateStrip {
  StoredSquare squares[kKeySquares];
};

// The value heads that a block takes, which share a key head.
struct HeadRun {
  int key_head, part, first, count;
};

// An operation's inputs, as the kernels see them.
struct Chunks {
  static constexpr int kMostHeadsInRun = 8;

  Chunks(const ops::Recurrence& in, const Tensor& workspace)
      : tokens(in.q.rows),
        count(ceil_div(tokens, kChunk)),
        sequences(in.sequences.count()),
        key_heads(in.heads.key_heads),
        value_heads(in.heads.value_heads),
        group(in.heads.group()),
        parts(ceil_div(group, kMostHeadsInRun)),
        strips(in.heads.value_dim / kSide),
        delta_rule(in.heads.delta_rule),
        starts(in.sequences.starts.data<int32_t>()),
        positions(in.positions.data<int32_t>()),
        q(in.q),
        k(in.k),
        v(in.v),
        log_decay(in.log_decay),
        beta(in.beta),
        prepared(workspace.data<Prepared>()) {}

  // A grid with a block for each run of heads, along x, and for each chunk, along y.
  dim3 grid() const { return dim3(key_heads * parts, count); }
  __device__ HeadRun own_heads() const {
    const int key_head = blockIdx.x / parts, part = blockIdx.x % parts;
    const int first = group * part / parts;
    return {key_head, part, key_head * group + first, group * (part + 1) / parts - first};
  }
  __device__ int64_t index(int chunk, int head) const {
    return int64_t{chunk} * value_heads + head;
  }

  int tokens, count, sequences;
  int key_heads, value_heads, group;
  int parts;   // The runs into which a key head's value heads are cut.
  int strips;  // Of a head's state.
  bool delta_rule;
  const int32_t *starts, *positions;
  Matrix<Bf16> q, k, v;
  Matrix<float> log_decay, beta;
  Prepared* prepared;  // [count, value_heads]
};

// What the backward's scans leave for gradients.cu.
struct Scanned {
  Matrix<Bf16> grad_out;
  Matrix<Bf16> y, grad_v;
  // [chunks, value_heads, strips]: the state before each chunk, and the gradient of that after it.
  StateStrip *states, *grad_states;
};

// A chunk of one head of q or k in shared memory, with zeros past the last token.
struct KeyTile {
  static constexpr int kRuns = kKeyDim / 8;
  uint4 runs[kChunk][kRuns + 1];  // The spare one is against bank conflicts.

  __device__ SquareView operator()(int i, int j) { return {&runs[kSide * i][2 * j], kRuns + 1, 1}; }

  // By the block's first kThreads threads.
  template <int kThreads>
  __device__ void start_loading(const Matrix<Bf16>& from, int tokens, int chunk, int head) {
    const int run = threadIdx.x % kRuns, row = threadIdx.x / kRuns, t = chunk * kChunk + row;
    const Bf16* first = &from(t, head * kKeyDim + 8 * run);
    const int stride = from.stride, left = tokens - t;
#pragma unroll
    for (int i = 0; i < kChunk; i += kThreads / kRuns)
      tiles::start_copy<16>(&runs[row + i][run], rows_below(first, i, stride), i < left);
  }
};

// The squares of row i of a bᵀ, up to the diagonal.
__device__ inline void add_dots(Square (&dots)[kChunkSquares], KeyTile& a, KeyTile& b, int i) {
#pragma unroll
  for (int k = 0; k < kKeySquares; ++k) {
    const uint4 left = a(i, k).left();
#pragma unroll
    for (int j = 0; j < kChunkSquares; ++j) {
      if (j <= i) dots[j].add_product(left, b(j, k).transposed_right());
    }
  }
}

void prepare(Device& device, const Chunks& in);
void scan(Device& device, const Chunks& in, const ops::LinearAttention& op);
void scan_both_ways(Device& device, const Chunks& in, const Scanned& scanned);
// `grad_q` and `grad_k` are [parts * tokens, key_width]: each run of heads has rows of its own.
void find_gradients(Device& device, const Chunks& in, const Scanned& scanned, const Tensor& grad_q,
                    const Tensor& grad_k, const Tensor& grad_log_decay, const Tensor& grad_beta);

}  // namespace weft::cuda::recurrent
