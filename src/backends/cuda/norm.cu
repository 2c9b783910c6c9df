// threadIdx.x keeps the same columns, P packs of N, in registers through all its rows. So each
// value is read once, and the parameters' gradients are summed where they arise.

#include "backends/cuda/totals.cuh"

namespace weft::cuda {
namespace {

constexpr int kThreads = 512;

template <int N, int P, class Visitor>
__device__ void for_own_packs(int cols, const Visitor& visit) {
#pragma unroll
  for (int p = 0; p < P; ++p) {
    const int col = (p * blockDim.x + threadIdx.x) * N;
    if (col < cols) visit(p, col);
  }
}

template <class T, int N>
struct Forward {
  Matrix<T, N> in, addend, sum, weight, bias, out;
  Matrix<float> stats;
  int64_t rows;
  int cols;
  bool centred;
  float eps, weight_offset;
};

template <class T, int N, int P>
__global__ void __launch_bounds__(kThreads) norm_kernel(Forward<T, N> a) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int cols = row < a.rows ? a.cols : 0;
  Floats<N> x[P];
  Packed<T, N> weights[P];
  float total = 0;
  if (row == 0) for_own_packs<N, P>(cols, [&](int, int col) { a.weight.prefetch(0, col); });
  take_turn();
  for_own_packs<N, P>(cols, [&](int p, int col) {
    weights[p] = a.weight.load_packed(0, col);
    x[p] = a.in.load(row, col);
    if (a.addend) {
      const Packed<T, N> rounded = pack<T>(x[p] += a.addend.load(row, col));
      a.sum.store_packed(row, col, rounded);
      x[p] = unpack(rounded);
    }
    for (int i = 0; i < N; ++i) total += x[p][i];
  });
  const float mean = a.centred ? across_row(total) / a.cols : 0;
  float squares = 0;
  for_own_packs<N, P>(cols, [&](int p, int) {
    for (int i = 0; i < N; ++i) squares += (x[p][i] - mean) * (x[p][i] - mean);
  });
  const float scale = rsqrtf(across_row(squares) / a.cols + a.eps);
  for_own_packs<N, P>(cols, [&](int p, int col) {
    const Floats<N> weight = unpack(weights[p]) += a.weight_offset;
    Floats<N> y = a.bias ? a.bias.load(0, col) : Floats<N>{};
    for (int i = 0; i < N; ++i) y[i] += (x[p][i] - mean) * scale * weight[i];
    a.out.store(row, col, y);
  });
  if (threadIdx.x < 2 && row < a.rows) a.stats(row, threadIdx.x) = threadIdx.x == 0 ? mean : scale;
}

template <class T, int N>
struct Backward {
  Matrix<T, N> in, weight, grad_out, grad_residual, grad_in;
  Matrix<float> stats;
  Totals totals[3];  // grad_weight, grad_bias and grad_in_sum.
  int64_t rows;
  int cols;
  bool centred;
  float weight_offset;
};

// Makes the compiler unpack it again, where it would keep twice as many registers of floats.
template <class T, int N>
__device__ void keep_packed(Packed<T, N>& packed) {
  for (uint32_t& word : reinterpret_cast<uint32_t(&)[4]>(packed)) asm volatile("" : "+r"(word));
}

// Takes R rows at a time, so that enough loads are in flight and the rows share one barrier.
// It keeps the first K of the totals: with one, two blocks fit, and one computes while the other
// waits. With none, as under LoRA, more fit, and each takes a single turn.
template <class T, int N, int P, int K, int R = P == 1 && K == 3 ? 2 : 1>
__global__ void __launch_bounds__(kThreads, K == 0       ? 4 - P
                                            : K * P == 1 ? 2
                                                         : 1)
    norm_backward_kernel(Backward<T, N> a) {
  const float share = 1.0F / a.cols;
  Floats<N> sums[3][P] = {};
  take_turn();
  for (int64_t start = blockIdx.x * blockDim.y * R; start < a.rows;
       start += gridDim.x * blockDim.y * R) {
    const int64_t first = start + threadIdx.y * R;
    const auto for_own_values = [&](const auto& visit) {
#pragma unroll
      for (int r = 0; r < R; ++r) {
        for_own_packs<N, P>(first + r < a.rows ? a.cols : 0,
                            [&](int p, int col) { visit(r, p, col); });
      }
    };
    Packed<T, N> in[R][P], grad_out[R][P], residual[R][P];  // Packed, to spare registers.
    float mean[R], scale[R];
    for_own_values([&](int r, int p, int col) {
      in[r][p] = a.in.load_packed(first + r, col);
      grad_out[r][p] = a.grad_out.load_packed(first + r, col);
      if (a.grad_residual) residual[r][p] = a.grad_residual.load_packed(first + r, col);
      // With few blocks resident, their next rows keep memory busy while these are summed.
      const int64_t next = first + r + gridDim.x * blockDim.y * R;
      if (K * P > 1 && next < a.rows && col * sizeof(T) % 32 == 0) {
        a.in.prefetch(next, col);
        a.grad_out.prefetch(next, col);
        if (a.grad_residual) a.grad_residual.prefetch(next, col);
        if (col == 0) a.stats.prefetch(next, 0);
      }
      mean[r] = a.stats(first + r, 0);
      scale[r] = a.stats(first + r, 1);
    });
    Floats<2 * R> moments = {};  // Of grad * weight, and of that times the normalized value.
    for_own_values([&](int r, int p, int col) {
      const Floats<N> x = unpack(in[r][p]), grad = unpack(grad_out[r][p]);
      const Floats<N> weight = a.weight.load(0, col) +=
          a.weight_offset;  // Each time, to spare registers.
      for (int i = 0; i < N; ++i) {
        const float product = grad[i] * (x[i] - mean[r]) * scale[r];
        moments[2 * r] += grad[i] * weight[i];
        moments[2 * r + 1] += product * weight[i];
        sums[0][p][i] += product;
        sums[1][p][i] += grad[i];
      }
    });
    moments = across_row(moments);
    for_own_values([&](int r, int p, int col) {
      if (K == 0) keep_packed(in[r][p]), keep_packed(grad_out[r][p]);
      const float shift = a.centred ? moments[2 * r] * share : 0;
      const float along = moments[2 * r + 1] * share * scale[r];
      const Floats<N> x = unpack(in[r][p]), grad = unpack(grad_out[r][p]);
      const Floats<N> weight = a.weight.load(0, col) += a.weight_offset;
      Floats<N> result = a.grad_residual ? unpack(residual[r][p]) : Floats<N>{};
      for (int i = 0; i < N; ++i)
        result[i] += (grad[i] * weight[i] - shift - (x[i] - mean[r]) * along) * scale[r];
      sums[2][p] += result;
      a.grad_in.store(first + r, col, result);
    });
    if (K == 0) return;
  }
#pragma unroll
  for (int k = 0; k < K; ++k) {
#pragma unroll
    for (int p = 0; p < P; ++p) {
      const int first = p * blockDim.x * N;
      if (a.totals[k] && first < a.cols)
        add_column_sums<kThreads * N>(sums[k][p], a.totals[k].of_part(blockIdx.x), first, a.cols);
    }
  }
}

// Calls visit.operator()<T, N, P>(threads across a row) and returns true, if the rows are made of
// whole packs and fit in a block's registers.
template <class Visitor>
bool with_row_shape(std::initializer_list<Tensor> tensors, const Visitor& visit) {
  const Tensor& first = *tensors.begin();
  const int64_t per_pack = 16 / size_of(first.dtype), packs = first.cols / per_pack;
  if (!can_pack(tensors, per_pack) || packs > 2 * kThreads) return false;
  with_type(first.dtype, [&]<class T>() {
    constexpr int N = 16 / sizeof(T);
    if (packs > kThreads)
      return visit.template operator()<T, N, 2>(round_up(ceil_div(packs, 2), 32));
    visit.template operator()<T, N, 1>(round_up(packs, 32));
  });
  return true;
}

}  // namespace

bool execute(Device& device, const ops::Norm& op) {
  const auto launch = [&]<class T, int N, int P>(int threads) {
    const dim3 block(threads, std::max(128 / threads, 1));
    launch_dependent(
        device, norm_kernel<T, N, P>, {dim3(ceil_div(op.in.rows, block.y)), block},
        {op.in, op.addend, op.sum, op.weight, op.bias, op.out, op.stats, op.in.rows,
         static_cast<int>(op.in.cols), op.kind == ops::NormKind::kLayer, op.eps, op.weight_offset});
  };
  return with_row_shape({op.in, op.addend, op.sum, op.weight, op.bias, op.out}, launch);
}

bool execute(Device& device, const ops::NormBackward& op) {
  const auto launch = [&]<class T, int N, int P>(int threads) {
    const dim3 block(threads, std::max(128 / threads, 1));
    const bool has_biases = op.grad_bias || op.grad_in_sum, sums = has_biases || op.grad_weight;
    const auto kernel = has_biases ? norm_backward_kernel<T, N, P, 3>
                        : sums     ? norm_backward_kernel<T, N, P, 1>
                                   : norm_backward_kernel<T, N, P, 0>;
    int64_t blocks = ceil_div(op.in.rows, block.y);
    if (sums) {
      int resident = 0;
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, block.x * block.y, 0);
      blocks = std::min<int64_t>(blocks, resident * device.multiprocessors());
    }
    with_totals(device, blocks, {op.grad_weight, op.grad_bias, op.grad_in_sum},
                [&](const Totals* to) {
                  launch_dependent(device, kernel, {dim3(blocks), block},
                                   {op.in,
                                    op.weight,
                                    op.grad_out,
                                    op.grad_residual,
                                    op.grad_in,
                                    op.stats,
                                    {to[0], to[1], to[2]},
                                    op.in.rows,
                                    static_cast<int>(op.in.cols),
                                    op.kind == ops::NormKind::kLayer,
                                    op.weight_offset});
                });
  };
  return with_row_shape({op.in, op.weight, op.grad_out, op.grad_residual, op.grad_in}, launch);
}

}  // namespace weft::cuda
