// Carries a state, or its gradient, from chunk to chunk. The columns of a state don't affect each
// other, so a warp keeps a strip of 16 in its registers. It computes everything transposed, with
// tokens along the columns. Each result is then the left operand of the next product as it stands,
// and warps share nothing but what they read.

#include "backends/cuda/recurrent/chunks.cuh"

namespace weft::cuda::recurrent {
namespace {

constexpr int kLoaders = 128;  // The threads that copy to shared memory.
constexpr int kMostWarps = 5;

struct ScanStage {
  KeyTile q, k;
  Prepared prepared;
};

using State = Square[kKeySquares];      // [kSide, kKeyDim]
using Tokens = Square[kChunkSquares];   // [kSide, kChunk]
using Operands = uint4[kChunkSquares];  // The same, rounded.

// A warp's strip of one head in one sequence.
struct Share {
  int sequence, head, strip;
  bool computes;  // Otherwise the warp only helps to load.

  // Blocks go through a head's strips, `warps` at a time, then the heads, and then the sequences.
  __device__ Share(const Chunks& in, int block, int warps)
      : sequence(block / (in.strips / warps) / in.value_heads),
        head(block / (in.strips / warps) % in.value_heads),
        strip(block % (in.strips / warps) * warps + warp_index()),
        computes(warp_index() < warps) {}

  // A lane moves four neighbouring values of a token at once. Transposed as they come, they put the
  // strip's columns in this order, which matters only where a state is loaded or stored.
  static __device__ int column_in_row(int row) { return row % 8 / 2 * 4 + row % 2 + row / 8 * 2; }

  // Calls visit(square, half, place) for the lane's places in a chunk of a matrix like v.
  template <class Visit>
  __device__ void each_place(const Chunks& in, const Matrix<Bf16>& matrix, int chunk,
                             const Visit& visit) const {
    const int t = chunk * kChunk + lane_index() / 4;
    Bf16* first = &matrix(t, (head * in.strips + strip) * kSide + lane_index() % 4 * 4);
    const int stride = matrix.stride, left = in.tokens - t;
#pragma unroll
    for (int i = 0; i < kChunk; i += 8) {
      uint2& place = *reinterpret_cast<uint2*>(rows_below(first, i, stride));
      if (i < left) visit(i / kSide, i / 8 % 2, place);
    }
  }
  // They still need flip_quarters, which would wait for them.
  __device__ void fetch(const Chunks& in, const Matrix<Bf16>& from, int chunk, Operands& to) const {
#pragma unroll
    for (uint4& square : to) square = {};
    each_place(in, from, chunk, [&](int n, int half, const uint2& place) {
      const uint2 four = place;
      (half == 0 ? to[n].x : to[n].z) = four.x;
      (half == 0 ? to[n].y : to[n].w) = four.y;
    });
  }
  __device__ void store(const Chunks& in, const Tokens& values, const Matrix<Bf16>& to,
                        int chunk) const {
    Operands flipped;
#pragma unroll
    for (int n = 0; n < kChunkSquares; ++n) flipped[n] = flip_quarters(values[n].rounded());
    each_place(in, to, chunk, [&](int n, int half, uint2& place) {
      place = half == 0 ? uint2{flipped[n].x, flipped[n].y} : uint2{flipped[n].z, flipped[n].w};
    });
  }
  __device__ void store(const Chunks& in, const State& state, StateStrip* to, int chunk) const {
    StateStrip& own = to[in.index(chunk, head) * in.strips + strip];
#pragma unroll
    for (int n = 0; n < kKeySquares; ++n) {
      own.squares[n].view().store(state[n].rounded(), column_in_row(Square::row(0)),
                                  column_in_row(Square::row(2)));
    }
  }
};

// Calls step(stage, values, chunk, is_own) for a sequence's chunks in order, where `values` are the
// warp's part of `matrix`, while the next chunk loads.
//
// A chunk is the own of the sequence that its state comes from: that of its first token, or in
// reverse, of its last. That sequence writes the results for all its tokens. The sequence may begin
// inside another's chunk, through which it goes first, only for the state that it has at the end.
template <bool kReverse, bool kNeedsQ, bool kDeltaRule, class Step>
__device__ void walk(const Chunks& in, const Share& own, const Matrix<Bf16>& matrix,
                     const Step& step) {
  extern __shared__ uint4 scan_memory[];
  auto* stages = reinterpret_cast<ScanStage*>(scan_memory);
  const int begin = in.starts[own.sequence] - in.starts[0];
  const int end = in.starts[own.sequence + 1] - in.starts[0];
  const int count = (end - 1) / kChunk - begin / kChunk + 1;
  const bool owns_first = kReverse ? end % kChunk == 0 || end == in.tokens : begin % kChunk == 0;
  if (count == 1 && !owns_first) return;

  Operands fetched = {};
  const auto chunk_at = [&](int i) {
    return kReverse ? (end - 1) / kChunk - i : begin / kChunk + i;
  };
  const auto start_loading = [&](int i) {
    const int chunk = chunk_at(i), key_head = own.head / in.group;
    if (own.computes) own.fetch(in, matrix, chunk, fetched);
    if (threadIdx.x >= kLoaders) return;
    ScanStage& stage = stages[i % 2];
    stage.k.start_loading<kLoaders>(in.k, in.tokens, chunk, key_head);
    if (kNeedsQ) stage.q.start_loading<kLoaders>(in.q, in.tokens, chunk, key_head);
    constexpr int kRuns = (kDeltaRule ? sizeof(Prepared) : offsetof(Prepared, t)) / sizeof(uint4);
    auto* to = reinterpret_cast<uint4*>(&stage.prepared) + threadIdx.x;
    const auto* from =
        reinterpret_cast<const uint4*>(&in.prepared[in.index(chunk, own.head)]) + threadIdx.x;
#pragma unroll
    for (int run = 0; run < kRuns; run += kLoaders) {
      if (run + kLoaders <= kRuns || run + threadIdx.x < kRuns)
        tiles::start_copy<16>(to + run, from + run, true);
    }
  };

  start_loading(0);
  for (int i = 0; i < count; ++i) {
    tiles::finish_copies();
    Operands values;
#pragma unroll
    for (int n = 0; n < kChunkSquares; ++n) values[n] = flip_quarters(fetched[n]);
    if (i + 1 < count) start_loading(i + 1);
    if (own.computes) step(stages[i % 2], values, chunk_at(i), i > 0 || owns_first);
  }
}

// to = (factors ∘ keys S)ᵀ
__device__ void read_state(const State& state, KeyTile& keys, const float* factors, Tokens& to) {
#pragma unroll
  for (int k = 0; k < kKeySquares; ++k) {
    const uint4 left = state[k].rounded();
#pragma unroll
    for (int n = 0; n < kChunkSquares; ++n) to[n].add_product(left, keys(n, k).transposed_right());
  }
#pragma unroll
  for (int n = 0; n < kChunkSquares; ++n) to[n] = to[n].times_columns(factors + kSide * n);
}

// S += keysᵀ (sign factors ∘ valuesᵀ)
__device__ void write_state(State& state, KeyTile& keys, const float* factors, const Tokens& values,
                            float sign = 1) {
#pragma unroll
  for (int k = 0; k < kChunkSquares; ++k) {
    const uint4 left = (values[k].times_columns(factors + kSide * k) * sign).rounded();
#pragma unroll
    for (int n = 0; n < kKeySquares; ++n) state[n].add_product(left, keys(k, n).right());
  }
}

__device__ void decay_state(State& state, float decay) {
#pragma unroll
  for (Square& square : state) square = square * decay;
}

// to += left(k) times the triangle, or times its transpose.
template <bool kTransposed, class Left>
__device__ void add_triangle(Tokens& to, const Left& left, Triangle<StoredSquare>& triangle) {
#pragma unroll
  for (int k = 0; k < kChunkSquares; ++k) {
    const uint4 operand = left(k);
#pragma unroll
    for (int n = 0; n < kChunkSquares; ++n) {
      if (kTransposed && n >= k)
        to[n].add_product(operand, triangle(n, k).view().transposed_right());
      if (!kTransposed && n <= k) to[n].add_product(operand, triangle(k, n).view().right());
    }
  }
}

// Calls use(stage, y, chunk) for each own chunk, while `state` is that before the chunk.
template <bool kNeedsQ, bool kDeltaRule, class Use>
__device__ void scan_forward(const Chunks& in, const Share& own, State& state, const Use& use) {
  walk<false, kNeedsQ, kDeltaRule>(
      in, own, in.v, [&](ScanStage& stage, const Operands& v, int chunk, bool is_own) {
        const Factors& factors = stage.prepared.factors;
        Tokens y;
        if constexpr (kDeltaRule) {
          Tokens predicted;
          read_state(state, stage.k, factors.read_k, predicted);
          const auto missed = [&](int k) {
            const Square given = Square::widened(v[k]);
            return Square::of([&](int e) { return given[e] - predicted[k][e]; }).rounded();
          };
          add_triangle<true>(y, missed, stage.prepared.t);
        } else {
#pragma unroll
          for (int n = 0; n < kChunkSquares; ++n) y[n] = Square::widened(v[n]);
        }
        if (is_own) use(stage, y, chunk);
        decay_state(state, factors.chunk_decay());
        write_state(state, stage.k, factors.write, y);
      });
}

template <bool kDeltaRule>
__device__ void scan_in_reverse(const Chunks& in, const Share& own, const Scanned& to) {
  State grad_state;
  walk<true, true, kDeltaRule>(
      in, own, to.grad_out, [&](ScanStage& stage, const Operands& grad, int chunk, bool is_own) {
        const Factors& factors = stage.prepared.factors;
        if (is_own) own.store(in, grad_state, to.grad_states, chunk);
        Tokens grad_y;
        read_state(grad_state, stage.k, factors.write, grad_y);
        add_triangle<false>(grad_y, [&](int k) { return grad[k]; }, stage.prepared.p);
        decay_state(grad_state, factors.chunk_decay());
        if constexpr (kDeltaRule) {
          Tokens grad_v;
          add_triangle<false>(grad_v, [&](int k) { return grad_y[k].rounded(); }, stage.prepared.t);
          if (is_own) own.store(in, grad_v, to.grad_v, chunk);
          write_state(grad_state, stage.k, factors.read_k, grad_v, -1);
        } else if (is_own) {
          own.store(in, grad_y, to.grad_v, chunk);
        }
        Tokens grad_out;
#pragma unroll
        for (int n = 0; n < kChunkSquares; ++n) grad_out[n] = Square::widened(grad[n]);
        write_state(grad_state, stage.q, factors.read_q, grad_out);
      });
}

// With `kept` states, there is one sequence.
template <bool kDeltaRule>
__global__ void __launch_bounds__(32 * kMostWarps, 1)
    forward_kernel(Chunks in, int warps, Matrix<Bf16> out, Matrix<float> kept,
                   const int32_t* slots) {
  const Share own(in, blockIdx.x, warps);
  State state;
  const auto each_kept = [&](const auto& visit) {
    const int dim = in.strips * kSide;
    float* first = &kept(slots[0], own.head * kKeyDim * dim + own.strip * kSide);
#pragma unroll
    for (int i = 0; i < 8 * kKeySquares; ++i) {
      const int key = i / 8 * kSide + Square::col(i % 8);
      visit(state[i / 8][i % 8], first[key * dim + Share::column_in_row(Square::row(i % 8))]);
    }
  };
  if (kept && own.computes && in.positions[0] > 0)
    each_kept([](float& value, const float& place) { value = place; });
  scan_forward<true, kDeltaRule>(in, own, state, [&](ScanStage& stage, const Tokens& y, int chunk) {
    Tokens result;
    read_state(state, stage.q, stage.prepared.factors.read_q, result);
    add_triangle<true>(result, [&](int k) { return y[k].rounded(); }, stage.prepared.p);
    own.store(in, result, out, chunk);
  });
  if (kept && own.computes) each_kept([](float value, float& place) { place = value; });
}

// The scan in reverse needs nothing from the one that finds the states again, so half of the blocks
// run each.
template <bool kDeltaRule>
__global__ void __launch_bounds__(32 * kMostWarps, 1)
    backward_kernel(Chunks in, int warps, Scanned to) {
  const int each = gridDim.x / 2;
  const Share own(in, blockIdx.x % each, warps);
  if (blockIdx.x < each) return scan_in_reverse<kDeltaRule>(in, own, to);
  State state;
  scan_forward<false, kDeltaRule>(in, own, state, [&](ScanStage&, const Tokens& y, int chunk) {
    own.store(in, state, to.states, chunk);
    if (kDeltaRule) own.store(in, y, to.y, chunk);
  });
}

template <class Kernel, class... Arguments>
void start_scans(Device& device, Kernel kernel, int scans, const Chunks& in,
                 const Arguments&... arguments) {
  const int strips = scans * in.sequences * in.value_heads * in.strips;
  int warps = in.strips % 4 == 0 ? 4 : kMostWarps;
  // Shared memory's bandwidth limits a block, so few strips are spread over more of the GPU.
  if (warps == 4 && strips / 2 <= device.multiprocessors()) warps = 2;
  constexpr int kBytes = 2 * sizeof(ScanStage);
  allow_shared(device, kernel, kBytes);
  kernel<<<strips / warps, std::max(kLoaders, 32 * warps), kBytes, device.stream()>>>(in, warps,
                                                                                      arguments...);
}

}  // namespace

void scan(Device& device, const Chunks& in, const ops::LinearAttention& op) {
  start_scans(device, in.delta_rule ? forward_kernel<true> : forward_kernel<false>, 1, in,
              Matrix<Bf16>(op.out), Matrix<float>(op.states), op.slots.data<const int32_t>());
}

void scan_both_ways(Device& device, const Chunks& in, const Scanned& scanned) {
  start_scans(device, in.delta_rule ? backward_kernel<true> : backward_kernel<false>, 2, in,
              scanned);
}

}  // namespace weft::cuda::recurrent
