#include <bit>

#include "backends/cuda/totals.cuh"

namespace weft::cuda {
namespace {

struct Rotation {
  const int32_t* positions;
  const float* angles;
  int pairs;
  float direction;  // 1, or -1 to rotate back.

  // Rotates the pairs (i + j, pairs + i + j) of one head.
  template <int N>
  __device__ void rotate(int64_t token, int i, Floats<N>& low, Floats<N>& high) const {
    const float* row = angles + int64_t{positions[token]} * 2 * pairs + i;
    const Floats<N> cos = unpack(*reinterpret_cast<const Packed<float, N>*>(row));
    const Floats<N> sin = unpack(*reinterpret_cast<const Packed<float, N>*>(row + pairs));
    for (int j = 0; j < N; ++j) {
      const float x = low[j];
      low[j] = x * cos[j] - high[j] * direction * sin[j];
      high[j] = high[j] * cos[j] + x * direction * sin[j];
    }
  }
};

template <class Op>
Rotation rotation_of(const Op& op, float direction) {
  return {op.positions.template data<int32_t>(), op.angles.template data<float>(),
          static_cast<int>(op.angles.cols / 2), direction};
}

// Where a head is one cache line, a thread takes one pack and gets the other from its neighbour.
// A warp's loads and stores are then of whole lines.
template <class T, int N>
void rotate_lines(Device& device, Rotation rotation, const Tensor& from, const Tensor& to) {
  const Matrix<T, N> in = from, out = to;
  for_each_pack<N>(device, from.rows, from.cols, [=] __device__(int64_t r, int64_t col) {
    const bool is_high = threadIdx.x % 8 >= 4;
    const Packed<T, N> own = in.load_packed(r, col);
    Packed<T, N> other = own;
    for (uint32_t& word : reinterpret_cast<uint32_t(&)[4]>(other))
      word = __shfl_xor_sync(0xffU << (threadIdx.x & 24), word, 4);
    Floats<N> low = unpack(is_high ? other : own), high = unpack(is_high ? own : other);
    rotation.rotate(r, threadIdx.x % 4 * N, low, high);
    if (is_high) low = high;
    out.store(r, col, low);
  });
}

template <class T, int N>
void rotate(Device& device, Rotation rotation, const Tensor& from, const Tensor& to) {
  if (rotation.pairs == 4 * N) return rotate_lines<T, N>(device, rotation, from, to);
  const Matrix<T, N> in = from, out = to;
  for_each_pack<N>(device, from.rows, from.cols / 2, [=] __device__(int64_t r, int64_t pair) {
    const int i = static_cast<int>(pair) % rotation.pairs;
    const int64_t col = 2 * pair - i;
    Floats<N> low = in.load(r, col), high = in.load(r, col + rotation.pairs);
    rotation.rotate(r, i, low, high);
    out.store(r, col, low);
    out.store(r, col + rotation.pairs, high);
  });
}

constexpr int kThreads = 256;
constexpr int kMostPairs = 8;  // For a thread.

// With a norm, a head is shared out over threadIdx.x, a power of two within a warp, and a block
// takes neighbouring heads. Each thread has P pairs of packs. Where only the first features are
// rotated, the rest are paired in the same way.
template <class T, int N, int P>
struct NormedHeads {
  using Part = Floats<N>[P][2];

  Rotation rotation;
  Matrix<T, N> in, q_weight, k_weight;
  int64_t count;  // Of all tokens' heads.
  int queries, heads, half;
  float eps, weight_offset;

  template <class Op>
  NormedHeads(const Op& op, float direction)
      : rotation(rotation_of(op, direction)),
        in(op.in),
        q_weight(op.q_weight),
        k_weight(op.k_weight),
        count(op.in.size() / op.heads.dim),
        queries(op.heads.query_heads),
        heads(op.heads.query_heads + op.heads.kv_heads),
        half(op.heads.dim / 2),
        eps(op.eps),
        weight_offset(op.weight_offset) {}

  dim3 block() const {
    const unsigned across = std::bit_ceil<unsigned>(ceil_div(half, N * P));
    return {across, kThreads / across};
  }
  __device__ int dim() const { return 2 * half; }
  // The first (h = 0) or the second feature of pair i.
  __device__ int feature(int i, int h) const {
    if (h == 0) return i < rotation.pairs ? i : rotation.pairs + i;
    return i < rotation.pairs ? rotation.pairs + i : half + i;
  }

  // visit(p, i) for each pack, whose pairs start at i.
  template <class Visitor>
  __device__ void for_own_packs(const Visitor& visit) const {
#pragma unroll
    for (int p = 0; p < P; ++p) {
      if (const int i = (p * blockDim.x + threadIdx.x) * N; i < half) visit(p, i);
    }
  }
  __device__ void load(const Matrix<T, N>& from, int64_t token, int head, Part& part) const {
    for_own_packs([&](int p, int i) {
      for (int h = 0; h < 2; ++h) part[p][h] = from.load(token, head * dim() + feature(i, h));
    });
  }
  __device__ void store(const Matrix<T, N>& to, int64_t token, int head, const Part& part) const {
    for_own_packs([&](int p, int i) {
      for (int h = 0; h < 2; ++h) to.store(token, head * dim() + feature(i, h), part[p][h]);
    });
  }
  __device__ void load_weight(int head, Part& part) const {
    Matrix<T, N> weight = k_weight;
    if (head < queries) weight = q_weight;
    load(weight, 0, 0, part);
    zip([&](float& value) { value += weight_offset; }, part);
  }
  __device__ void rotate(int64_t token, Part& part) const {
    for_own_packs([&](int p, int i) {
      if (i < rotation.pairs) rotation.rotate(token, i, part[p][0], part[p][1]);
    });
  }
  // visit(value...) for each place in the parts.
  template <class Visitor, class... Parts>
  static __device__ void zip(const Visitor& visit, Parts&... parts) {
#pragma unroll
    for (int i = 0; i < 2 * N * P; ++i) visit(parts[i / (2 * N)][i / N % 2][i % N]...);
  }
  // The mean of the products over the head. The whole warp calls it.
  __device__ float mean_product(const Part& a, const Part& b) const {
    float sum = 0;
    zip([&](float x, float y) { sum += x * y; }, a, b);
    for (int apart = blockDim.x / 2; apart > 0; apart /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, apart);
    return sum / dim();
  }
};

template <class T, int N, int P>
__global__ void __launch_bounds__(kThreads)
    normed_kernel(NormedHeads<T, N, P> a, Matrix<T, N> out) {
  const int64_t item = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, token = item / a.heads;
  const int head = item % a.heads;
  Floats<N> x[P][2] = {}, weight[P][2] = {};
  take_turn();
  if (item < a.count) a.load(a.in, token, head, x);
  a.load_weight(head, weight);
  const float scale = rsqrtf(a.mean_product(x, x) + a.eps);
  if (item >= a.count) return;
  a.zip([&](float& value, float w) { value = value * scale * w; }, x, weight);
  a.rotate(token, x);
  a.store(out, token, head, x);
}

// The grid is a multiple of the heads, so a thread stays with one, and sums its weight's gradient.
// If the weights don't learn, more blocks fit, and each takes a single turn.
template <bool kLearns, class T, int N, int P>
__global__ void __launch_bounds__(kThreads, kLearns ? 2 : 3)
    normed_backward_kernel(NormedHeads<T, N, P> a, Matrix<T, N> grads, Totals grad_q_weight,
                           Totals grad_k_weight) {
  const int first = blockIdx.x * blockDim.y, head = (first + threadIdx.y) % a.heads;
  const int apart = gridDim.x * blockDim.y;
  Floats<N> weight[P][2] = {}, sums[P][2] = {};
  take_turn();
  a.load_weight(head, weight);
  int64_t token = (first + threadIdx.y) / a.heads;
  for (int64_t item = first; item < a.count; item += apart, token += apart / a.heads) {
    const bool exists = item + threadIdx.y < a.count;
    Floats<N> x[P][2] = {}, grad[P][2] = {};
    if (exists) {
      a.load(a.in, token, head, x);
      a.load(grads, token, head, grad);
      a.rotate(token, grad);
    }
    const float mean_square = a.mean_product(x, x);
    const float scale = exists ? rsqrtf(mean_square + a.eps) : 0;
    a.zip(
        [&](float& value, float& g, float w, float& sum) {
          value *= scale;
          sum += g * value;
          g *= w;
        },
        x, grad, weight, sums);
    const float along = a.mean_product(grad, x);
    a.zip([&](float value, float& g) { g = (g - value * along) * scale; }, x, grad);
    if (exists) a.store(grads, token, head, grad);
    if (!kLearns) break;
  }
  if (!kLearns) return;

  __shared__ float joined[kThreads * 2 * N * P];  // [blockDim.y, dim]
  a.for_own_packs([&](int p, int i) {
    for (int j = 0; j < 2 * N; ++j)
      joined[threadIdx.y * a.dim() + a.feature(i, j / N) + j % N] = sums[p][j / N][j % N];
  });
  __syncthreads();
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < a.dim(); i += kThreads) {
    float of_queries = 0, of_keys = 0;
    for (int y = 0, h = first % a.heads; y < blockDim.y; ++y, h = h + 1 < a.heads ? h + 1 : 0) {
      const float sum = joined[y * a.dim() + i];
      of_queries += h < a.queries ? sum : 0;
      of_keys += h < a.queries ? 0 : sum;
    }
    if (grad_q_weight) atomicAdd(&grad_q_weight.of_part(blockIdx.x)[i], of_queries);
    if (grad_k_weight) atomicAdd(&grad_k_weight.of_part(blockIdx.x)[i], of_keys);
  }
}

// Calls visit.operator()<T, N>() and returns true, if the pairs are made of whole packs. With a
// norm, a head must fit in a warp, and be rotated from its start. Without, all of it is rotated.
template <class Op, class Visitor>
bool with_head_packs(const Op& op, const Tensor& out, const Visitor& visit) {
  const int64_t half = op.heads.dim / 2, per_pack = 16 / size_of(out.dtype);
  const bool fits = op.q_weight
                        ? half <= 32 * kMostPairs && op.first_rotated == 0 && !op.adjacent_pairs
                        : ops::rotates_halves(op);
  if (!fits || op.heads.dim % (2 * per_pack) != 0 || op.angles.cols % (2 * per_pack) != 0 ||
      !can_pack({op.in, out, op.q_weight, op.k_weight, op.angles}, per_pack))
    return false;
  with_type(out.dtype, [&]<class T>() { visit.template operator()<T, 16 / sizeof(T)>(); });
  return true;
}

}  // namespace

bool execute(Device& device, const ops::Rope& op) {
  return with_head_packs(op, op.out, [&]<class T, int N>() {
    if (!op.q_weight) return rotate<T, N>(device, rotation_of(op, 1), op.in, op.out);
    const NormedHeads<T, N, kMostPairs / N> heads(op, 1);
    const dim3 block = heads.block();
    launch_dependent(device, normed_kernel<T, N, kMostPairs / N>,
                     {dim3(ceil_div(heads.count, block.y)), block}, heads, {op.out});
  });
}

bool execute(Device& device, const ops::RopeBackward& op) {
  return with_head_packs(op, op.grad, [&]<class T, int N>() {
    if (!op.q_weight) return rotate<T, N>(device, rotation_of(op, -1), op.grad, op.grad);
    const NormedHeads<T, N, kMostPairs / N> heads(op, -1);
    const dim3 block = heads.block();
    if (!op.grad_q_weight && !op.grad_k_weight) {
      return launch_dependent(device, normed_backward_kernel<false, T, N, kMostPairs / N>,
                              {dim3(ceil_div(heads.count, block.y)), block}, heads, op.grad, {},
                              {});
    }
    const int resident = 2 * device.multiprocessors();
    const int blocks = std::max(resident / heads.heads, 1) * heads.heads;
    with_totals(device, blocks, {op.grad_q_weight, op.grad_k_weight}, [&](const Totals* to) {
      launch_dependent(device, normed_backward_kernel<true, T, N, kMostPairs / N>,
                       {dim3(blocks), block}, heads, op.grad, to[0], to[1]);
    });
  });
}

}  // namespace weft::cuda
