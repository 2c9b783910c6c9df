#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

struct Rotation {
  const int32_t* positions;
  const float* angles;
  int half;
  float direction;  // 1, or -1 to turn back.

  // Turns the pairs (i + j, half + i + j) of one head.
  template <int N>
  __device__ void turn(int64_t token, int i, Floats<N>& low, Floats<N>& high) const {
    const float* row = angles + int64_t{positions[token]} * 2 * half + i;
    const Floats<N> cos = unpack(*reinterpret_cast<const Packed<float, N>*>(row));
    const Floats<N> sin = unpack(*reinterpret_cast<const Packed<float, N>*>(row + half));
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
          static_cast<int>(op.heads.dim / 2), direction};
}

template <class T, int N>
void rotate_as(Device& device, Rotation rotation, const Tensor& from, const Tensor& to) {
  const Matrix<T, N> in = from, out = to;
  for_each_pack<N>(device, from.rows, from.cols / 2, [=] __device__(int64_t r, int64_t pair) {
    const int i = static_cast<int>(pair) % rotation.half;
    const int64_t col = 2 * pair - i;
    Floats<N> low = in.load(r, col), high = in.load(r, col + rotation.half);
    rotation.turn(r, i, low, high);
    out.store(r, col, low);
    out.store(r, col + rotation.half, high);
  });
}

void rotate(Device& device, Rotation rotation, const Tensor& in, const Tensor& out) {
  with_packs({in, out, in.slice_cols(0, rotation.half)},
             [&]<class T, int N>() { rotate_as<T, N>(device, rotation, in, out); });
}

// With a norm, a warp takes a head.
template <class T>
struct NormedHeads {
  Rotation rotation;
  Matrix<T> in, q_weight, k_weight;
  int queries, heads;
  float eps;

  template <class Op>
  NormedHeads(const Op& op, float direction)
      : rotation(rotation_of(op, direction)),
        in(op.in),
        q_weight(op.q_weight),
        k_weight(op.k_weight),
        queries(op.heads.queries),
        heads(op.heads.queries + op.heads.keys),
        eps(op.eps) {}

  __device__ int dim() const { return 2 * rotation.half; }
  __device__ float x(int64_t token, int head, int i) const { return in(token, head * dim() + i); }
  __device__ float weight(int head, int i) const {
    return (head < queries ? q_weight : k_weight)(0, i);
  }
  __device__ float scale(int64_t token, int head, int lane) const {
    float squares = 0;
    for (int i = lane; i < dim(); i += 32) squares += x(token, head, i) * x(token, head, i);
    return rsqrtf(across_warp(squares) / dim() + eps);
  }
};

template <class T>
void normalize_and_rotate(Device& device, const ops::Rope& op) {
  const NormedHeads<T> a(op, 1);
  const Matrix<T> out = op.out;
  for_each_warp(device, op.in.rows * a.heads, [=] __device__(int64_t item, int lane) {
    const int64_t t = item / a.heads;
    const int h = item % a.heads, half = a.rotation.half;
    const float scale = a.scale(t, h, lane);
    for (int i = lane; i < half; i += 32) {
      Floats<1> low = {a.x(t, h, i) * scale * a.weight(h, i)};
      Floats<1> high = {a.x(t, h, half + i) * scale * a.weight(h, half + i)};
      a.rotation.turn(t, i, low, high);
      out(t, h * a.dim() + i) = low[0];
      out(t, h * a.dim() + half + i) = high[0];
    }
  });
}

// blockIdx.y is the head. Each warp sums its tokens' weight gradients in its own shared row.
template <class T>
__global__ void normed_backward_kernel(NormedHeads<T> a, Matrix<T> grad, int64_t tokens,
                                       float* grad_q_weight, float* grad_k_weight) {
  extern __shared__ float rows[];  // [warps, 2, dim]
  const int lane = threadIdx.x, h = blockIdx.y, dim = a.dim(), half = a.rotation.half;
  float* sums = rows + threadIdx.y * 2 * dim;
  float* turned = sums + dim;
  for (int i = lane; i < dim; i += 32) sums[i] = 0;
  for (int64_t t = blockIdx.x * blockDim.y + threadIdx.y; t < tokens; t += gridDim.x * blockDim.y) {
    for (int i = lane; i < half; i += 32) {
      Floats<1> low = {grad(t, h * dim + i)}, high = {grad(t, h * dim + half + i)};
      a.rotation.turn(t, i, low, high);
      turned[i] = low[0];
      turned[half + i] = high[0];
    }
    const float scale = a.scale(t, h, lane);
    __syncwarp();
    float along = 0;
    for (int i = lane; i < dim; i += 32) {
      const float product = turned[i] * a.x(t, h, i) * scale;
      sums[i] += product;
      along += product * a.weight(h, i);
    }
    along = across_warp(along) / dim;
    for (int i = lane; i < dim; i += 32) {
      grad(t, h * dim + i) = (turned[i] * a.weight(h, i) - a.x(t, h, i) * scale * along) * scale;
    }
    __syncwarp();
  }
  __syncthreads();
  float* totals = h < a.queries ? grad_q_weight : grad_k_weight;
  for (int i = threadIdx.y * 32 + lane; totals != nullptr && i < dim; i += blockDim.y * 32) {
    float sum = 0;
    for (unsigned warp = 0; warp < blockDim.y; ++warp) sum += rows[warp * 2 * dim + i];
    atomicAdd(&totals[i], sum);
  }
}

}  // namespace

void execute(Device& device, const ops::Rope& op) {
  if (!op.q_weight) return rotate(device, rotation_of(op, 1), op.in, op.out);
  with_type(op.in.dtype, [&]<class T>() { normalize_and_rotate<T>(device, op); });
}

void execute(Device& device, const ops::RopeBackward& op) {
  if (!op.q_weight) return rotate(device, rotation_of(op, -1), op.grad, op.grad);
  with_type(op.in.dtype, [&]<class T>() {
    const NormedHeads<T> heads(op, -1);
    const dim3 grid(
        std::min(ceil_div(op.grad.rows, 8), ceil_div(16 * device.multiprocessors(), heads.heads)),
        heads.heads);
    normed_backward_kernel<T>
        <<<grid, dim3(32, 8), 8 * 2 * op.heads.dim * sizeof(float), device.stream()>>>(
            heads, op.grad, op.grad.rows, op.grad_q_weight.data<float>(),
            op.grad_k_weight.data<float>());
  });
}

}  // namespace weft::cuda
