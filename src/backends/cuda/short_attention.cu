// bf16 attention over short sequences of uneven lengths. There, most of cuDNN's time goes to
// passes over its workspace and to the empty parts of its large tiles. These kernels read the
// packed rows where they lie, and write each result once.
//
// A block keeps 64 tokens of one head in shared memory, and streams the tokens that they meet past
// them, as FlashAttention does. The backward computes the scores twice, once for the queries'
// gradient and once for the keys' and values', and so needs no atomic additions.

#include <cfloat>
#include <climits>

#include "backends/cuda/fast_paths.h"
#include "backends/cuda/warp_tiles.cuh"

namespace weft::cuda {
namespace {

using namespace tiles;

constexpr int kWidestHead = 128;
constexpr float kLog2E = 1.442695041F;

struct Arguments {
  const int32_t* starts;
  int sequences;
  int heads, group, dim;
  unsigned window;
  float scale;
  Matrix<Bf16> q, k, v, out;
  float* lse;
  Matrix<Bf16> grad_out = Tensor(), grad_q = Tensor(), grad_k = Tensor(), grad_v = Tensor();
  float* shifts;  // grad_out · out for each token and head, laid out as lse is.
};

// A block's tokens: 64 positions of one sequence, from `first` on.
struct Share {
  const Arguments& a;
  int head, start, length, first;

  // Sequence s has the blocks from number starts[s] / 64 + s on, of which the last may be spare.
  __device__ Share(const Arguments& arguments, int heads) : a(arguments), head(blockIdx.x % heads) {
    const int number = blockIdx.x / heads;
    int begun = 0;
#pragma unroll 4
    for (int s = threadIdx.x % 32; s < a.sequences; s += 32)
      begun += a.starts[s] / kBlockRows + s <= number ? 1 : 0;
    const int s = __reduce_add_sync(kAllLanes, begun) - 1;
    start = a.starts[s];
    length = a.starts[s + 1] - start;
    first = (number - s - start / kBlockRows) * kBlockRows;
  }

  __device__ Region rows(const Matrix<Bf16>& all, int position, int of_head) const {
    return {&all(start + position, of_head * a.dim), all.stride, length - position, a.dim};
  }
  // The place of a token's logsumexp.
  __device__ int64_t statistic(int position, int of_head) const {
    return int64_t{start + position} * a.heads + of_head;
  }
  // A key after the query wraps round to a large number.
  __device__ bool sees(int query, int key) const {
    return static_cast<unsigned>(query - key) < a.window;
  }
  __device__ int first_of_warp() const { return first + threadIdx.x / 32 * kWarpRows; }
};

// Two stages of two tiles, of 32 KiB in all.
template <int kDim>
struct Stream {
  static constexpr int kRows = 4096 / kDim;
  struct Stage {
    Tile<kRows, kDim> first, second;
    float lse[kRows], shifts[kRows];
  } stages[2];

  // use(i, stage) for each i below `count`, while load(i + 1, the other stage) is under way.
  template <class Load, class Use>
  __device__ void run(int count, const Load& load, const Use& use) {
    load(0, stages[0]);
    for (int i = 0; i < count; ++i) {
      finish_copies();
      if (i + 1 < count) load(i + 1, stages[(i + 1) % 2]);
      use(i, stages[i % 2]);
    }
  }

  // use(first key's position, keys, values) for all that the warp's queries see.
  template <class Use>
  __device__ void run_over_keys(const Share& own, const Use& use) {
    const int begin = ops::first_visible(own.first, own.a.window),
              key_head = own.head / own.a.group;
    const int end = min(own.first + kBlockRows, own.length);
    run((end - begin + kRows - 1) / kRows,
        [&](int i, Stage& stage) {
          stage.first.start_loading(own.rows(own.a.k, begin + i * kRows, key_head));
          stage.second.start_loading(own.rows(own.a.v, begin + i * kRows, key_head));
        },
        [&](int i, Stage& stage) {
          const int key = begin + i * kRows, query = own.first_of_warp();
          if (query < own.length && key < query + kWarpRows) use(key, stage.first, stage.second);
        });
  }
};

template <int kDim, int kOwnTiles>
struct Room {
  Stream<kDim> stream;
  Tile<kBlockRows, kDim> own[kOwnTiles];

  static __device__ Room& of_block() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<Room&>(shared);
  }
};

__device__ float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <int kDim>
__global__ void __launch_bounds__(kBlockThreads, 4)
    output_kernel(const __grid_constant__ Arguments a) {
  const Share own(a, a.heads);
  if (own.first >= own.length) return;
  auto& room = Room<kDim, 1>::of_block();
  auto& queries = room.own[0];
  queries.start_loading(own.rows(a.q, own.first, own.head));

  // The running softmax, in base 2. Each lane totals its own columns.
  Sums<kDim> out;
  float peaks[2] = {-FLT_MAX, -FLT_MAX}, totals[2] = {};
  room.stream.run_over_keys(own, [&](int key, auto& keys, auto& values) {
    auto scores = times_transposed(queries, keys);
    float higher[2] = {peaks[0], peaks[1]}, fades[2];
    scores.each([&](int half, int col, float& x) {
      x = own.sees(own.first + out.row(half), key + col) ? x * (a.scale * kLog2E) : -INFINITY;
      higher[half] = fmaxf(higher[half], x);
    });
    for (int half = 0; half < 2; ++half) {
      const float peak = across_quad<Larger>(higher[half]);
      fades[half] = power_of_two(peaks[half] - peak);
      totals[half] *= fades[half];
      peaks[half] = peak;
    }
    scores.each([&](int half, int, float& x) {
      x = power_of_two(x - peaks[half]);
      totals[half] += x;
    });
    out.each([&](int half, int, float& x) { x *= fades[half]; });
    add_matmul(out, scores, values);
  });

  float shares[2];
  for (int half = 0; half < 2; ++half) {
    const float total = across_quad(totals[half]);
    const int position = own.first + out.row(half);
    shares[half] = 1 / total;
    if (a.lse != nullptr && position < own.length && threadIdx.x % 4 == 0)
      a.lse[own.statistic(position, own.head)] = (peaks[half] + log2f(total)) / kLog2E;
  }
  out.each([&](int half, int, float& x) { x *= shares[half]; });
  queries.store(out, own.rows(a.out, own.first, own.head));
}

// The dot product of two regions' rows, by the four lanes that share that row of Sums.
template <int kDim>
__device__ float dot_of_rows(const Region& a, const Region& b, int row) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kDim / 8; i += 4) {
    const int run = i + threadIdx.x % 4;
    const uint4 raw[] = {a.has(row, run) ? *a.at(row, run) : uint4{},
                         b.has(row, run) ? *b.at(row, run) : uint4{}};
    const Floats<16> both = unpack(reinterpret_cast<const Packed<Bf16, 16>&>(raw));
    for (int j = 0; j < 8; ++j) sum += both[j] * both[8 + j];
  }
  return across_quad(sum);
}

// Also writes the shifts, for the next kernel.
template <int kDim>
__global__ void __launch_bounds__(kBlockThreads, 3)
    query_gradient_kernel(const __grid_constant__ Arguments a) {
  const Share own(a, a.heads);
  if (own.first >= own.length) return;
  auto& room = Room<kDim, 2>::of_block();
  auto &queries = room.own[0], &grad_outs = room.own[1];
  const Region grad_out = own.rows(a.grad_out, own.first, own.head);
  queries.start_loading(own.rows(a.q, own.first, own.head));
  grad_outs.start_loading(grad_out);

  Sums<kDim> grad_q;
  float lse[2] = {}, shifts[2];
  for (int half = 0; half < 2; ++half) {
    const int position = own.first + grad_q.row(half);
    if (position < own.length) lse[half] = a.lse[own.statistic(position, own.head)] * kLog2E;
    shifts[half] =
        dot_of_rows<kDim>(grad_out, own.rows(a.out, own.first, own.head), grad_q.row(half));
  }
  room.stream.run_over_keys(own, [&](int key, auto& keys, auto& values) {
    auto scores = times_transposed(queries, keys), grads = times_transposed(grad_outs, values);
    grads.each(
        [&](int half, int col, float& grad, float score) {
          const float weight = power_of_two(score * (a.scale * kLog2E) - lse[half]);
          grad = own.sees(own.first + grad_q.row(half), key + col) ? weight * (grad - shifts[half])
                                                                   : 0;
        },
        scores);
    add_matmul(grad_q, grads, keys);
  });
  for (int half = 0; half < 2; ++half) {
    const int position = own.first + grad_q.row(half);
    if (position < own.length && threadIdx.x % 4 == 0)
      a.shifts[own.statistic(position, own.head)] = shifts[half];
  }
  grad_q.each([&](int, int, float& x) { x *= a.scale; });
  queries.store(grad_q, own.rows(a.grad_q, own.first, own.head));
}

// The block's head is a KV head, and the scores are transposed. Queries past the sequence's end
// are zeros, as are their gradients, so they add nothing.
template <int kDim>
__global__ void __launch_bounds__(kBlockThreads, kDim == 64 ? 3 : 2)
    key_gradient_kernel(const __grid_constant__ Arguments a) {
  constexpr int kRows = Stream<kDim>::kRows;
  const Share own(a, a.heads / a.group);
  if (own.first >= own.length) return;
  auto& room = Room<kDim, 2>::of_block();
  auto &keys = room.own[0], &values = room.own[1];
  keys.start_loading(own.rows(a.k, own.first, own.head));
  values.start_loading(own.rows(a.v, own.first, own.head));

  Sums<kDim> grad_k, grad_v;
  const int steps =
      (min(static_cast<unsigned>(own.length - own.first), kBlockRows + a.window) + kRows - 1) /
      kRows;
  const auto load = [&](int i, auto& stage) {
    const int query = own.first + i % steps * kRows, head = own.head * a.group + i / steps;
    stage.first.start_loading(own.rows(a.q, query, head));
    stage.second.start_loading(own.rows(a.grad_out, query, head));
    if (threadIdx.x >= kRows) return;
    const bool exists = query + threadIdx.x < own.length;
    const int64_t place = own.statistic(exists ? query + threadIdx.x : 0, head);
    start_copy<4>(&stage.lse[threadIdx.x], &a.lse[place], exists);
    start_copy<4>(&stage.shifts[threadIdx.x], &a.shifts[place], exists);
  };
  room.stream.run(a.group * steps, load, [&](int i, auto& stage) {
    const int query = own.first + i % steps * kRows;
    if (own.first_of_warp() >= min(own.length, query + kRows)) return;
    auto weights = times_transposed(keys, stage.first),
         grads = times_transposed(values, stage.second);
    weights.each(
        [&](int half, int col, float& weight, float& grad) {
          weight = own.sees(query + col, own.first + grad_k.row(half))
                       ? power_of_two(weight * (a.scale * kLog2E) - stage.lse[col] * kLog2E)
                       : 0;
          grad = weight * (grad - stage.shifts[col]);
        },
        grads);
    add_matmul(grad_v, weights, stage.second);
    add_matmul(grad_k, grads, stage.first);
  });
  grad_k.each([&](int, int, float& x) { x *= a.scale; });
  keys.store(grad_k, own.rows(a.grad_k, own.first, own.head));
  values.store(grad_v, own.rows(a.grad_v, own.first, own.head));
}

template <class Op>
Arguments arguments_of(const Op& op) {
  return {op.sequences.starts.template data<int32_t>(),
          static_cast<int>(op.sequences.count()),
          static_cast<int>(op.heads.query_heads),
          static_cast<int>(op.heads.group()),
          static_cast<int>(op.heads.dim),
          static_cast<unsigned>(op.heads.window > 0 ? std::min<int64_t>(op.heads.window, INT_MAX)
                                                    : INT_MAX),
          op.heads.scale,
          op.q,
          op.k,
          op.v,
          op.out,
          op.lse.template data<float>()};
}

template <class Kernel>
void launch_over_tiles(Device& device, Kernel kernel, int64_t bytes, const Arguments& a,
                       int64_t tokens, int64_t heads) {
  allow_shared(device, kernel, bytes);
  kernel<<<(tokens / kBlockRows + a.sequences) * heads, kBlockThreads, bytes, device.stream()>>>(a);
}

// Calls visit.operator()<width>() with the narrowest tile that holds a head. False if none does, or
// if the tensors can't be read 16 bytes at a time.
template <class Visitor>
bool with_head_width(int64_t dim, std::initializer_list<Tensor> tensors, const Visitor& visit) {
  if (dim > kWidestHead || dim % 8 != 0 || !can_pack(tensors, 8)) return false;
  if (dim > 64) {
    visit.template operator()<kWidestHead>();
  } else {
    visit.template operator()<64>();
  }
  return true;
}

}  // namespace

bool run_short_attention(Device& device, const ops::Attention& op) {
  return with_head_width(op.heads.dim, {op.q, op.k, op.v, op.out}, [&]<int kDim>() {
    launch_over_tiles(device, output_kernel<kDim>, sizeof(Room<kDim, 1>), arguments_of(op),
                      op.q.rows, op.heads.query_heads);
  });
}

bool run_short_attention(Device& device, const ops::AttentionBackward& op) {
  return with_head_width(
      op.heads.dim, {op.q, op.k, op.v, op.out, op.grad_out, op.grad_q, op.grad_k, op.grad_v},
      [&]<int kDim>() {
        Arguments a = arguments_of(op);
        a.grad_out = op.grad_out;
        a.grad_q = op.grad_q;
        a.grad_k = op.grad_k;
        a.grad_v = op.grad_v;
        a.shifts = reinterpret_cast<float*>(device.workspace(op.lse.bytes()));
        launch_over_tiles(device, query_gradient_kernel<kDim>, sizeof(Room<kDim, 2>), a, op.q.rows,
                          op.heads.query_heads);
        launch_over_tiles(device, key_gradient_kernel<kDim>, sizeof(Room<kDim, 2>), a, op.q.rows,
                          op.heads.kv_heads);
      });
}

}  // namespace weft::cuda
