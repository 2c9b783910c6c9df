// threadIdx.x keeps the same columns, P packs of N, in registers through all its rows. So each
// value is read once, and the parameters' gradients are summed where they arise.

#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kMostPacks = 64;  // For unaligned or very wide rows, which spill to local memory.

template <int N, int P, class Visitor>
__device__ void for_own_packs(int cols, const Visitor& visit) {
#pragma unroll(P == kMostPacks ? 1 : P)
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
  float eps;
};

template <class T, int N, int P>
__global__ void __launch_bounds__(kThreads) norm_kernel(Forward<T, N> a) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int cols = row < a.rows ? a.cols : 0;
  Floats<N> x[P];
  float total = 0;
  for_own_packs<N, P>(cols, [&](int p, int col) {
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
    const Floats<N> weight = a.weight.load(0, col);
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
  float* totals[3];  // grad_weight, grad_bias and grad_in_sum; each may be null.
  int64_t rows;
  int cols;
  bool centred;
};

// A thread's share of one row, still packed, to spare registers.
template <class T, int N, int P>
struct Loaded {
  Packed<T, N> in[P], grad_out[P], residual[P];
  float mean, scale;

  __device__ void fetch(const Backward<T, N>& a, int64_t row) {
    if (row >= a.rows) return;
    mean = a.stats(row, 0);
    scale = a.stats(row, 1);
    for_own_packs<N, P>(a.cols, [&](int p, int col) {
      in[p] = a.in.load_packed(row, col);
      grad_out[p] = a.grad_out.load_packed(row, col);
      residual[p] = a.grad_residual ? a.grad_residual.load_packed(row, col) : pack<T>(Floats<N>{});
    });
  }
};

// The next rows are on their way while this one is reduced.
template <class T, int N, int P>
__global__ void __launch_bounds__(kThreads, 1) norm_backward_kernel(Backward<T, N> a) {
  const int64_t apart = gridDim.x * blockDim.y;
  Floats<N> sums[3][P] = {};
  Loaded<T, N, P> next = {}, after_next = {};
  int64_t row = blockIdx.x * blockDim.y + threadIdx.y;
  next.fetch(a, row);
  if (P == 1) after_next.fetch(a, row + apart);
  for (; row - threadIdx.y < a.rows; row += apart) {
    const Loaded<T, N, P> now = next;
    if (P == 1) next = after_next;
    (P == 1 ? after_next : next).fetch(a, row + (P == 1 ? 2 : 1) * apart);
    const int cols = row < a.rows ? a.cols : 0;
    Floats<N> unit[P], grad[P];  // The second is times the weight.
    Floats<2> moments = {};      // Of grad, and of grad * unit.
    for_own_packs<N, P>(cols, [&](int p, int col) {
      const Floats<N> weight = a.weight.load(0, col);
      unit[p] = unpack(now.in[p]);
      grad[p] = unpack(now.grad_out[p]);
      for (int i = 0; i < N; ++i) {
        unit[p][i] = (unit[p][i] - now.mean) * now.scale;
        sums[0][p][i] += grad[p][i] * unit[p][i];
        sums[1][p][i] += grad[p][i];
        grad[p][i] *= weight[i];
        moments[0] += grad[p][i];
        moments[1] += grad[p][i] * unit[p][i];
      }
    });
    moments = across_row(moments);
    const float share = 1.0F / a.cols;
    const float shift = a.centred ? moments[0] * share : 0, along = moments[1] * share;
    for_own_packs<N, P>(cols, [&](int p, int col) {
      Floats<N> result = unpack(now.residual[p]);
      for (int i = 0; i < N; ++i)
        result[i] += (grad[p][i] - shift - unit[p][i] * along) * now.scale;
      sums[2][p] += result;
      a.grad_in.store(row, col, result);
    });
  }
#pragma unroll
  for (int k = 0; k < 3; ++k) {
#pragma unroll(P == kMostPacks ? 1 : P)
    for (int p = 0; p < P; ++p) {
      const int first = p * blockDim.x * N;
      if (a.totals[k] != nullptr && first < a.cols)
        add_column_sums<kThreads * N>(sums[k][p], a.totals[k], first, a.cols);
    }
  }
}

// Calls visit.operator()<T, N, P>(threads across a row).
template <class Visitor>
void with_row_shape(std::initializer_list<Tensor> tensors, const Visitor& visit) {
  const int64_t cols = tensors.begin()->cols;
  require_at_most(cols, kThreads * kMostPacks, "the model's width");
  with_type(tensors.begin()->dtype, [&]<class T>() {
    constexpr int N = 16 / sizeof(T);
    const auto threads = [&](int each) {
      return static_cast<int>(round_up(ceil_div(cols, each), 32));
    };
    if (!can_pack(tensors, N) || cols > 2 * N * kThreads) {
      return visit.template operator()<T, 1, kMostPacks>(std::min(threads(1), kThreads));
    }
    if (cols > N * kThreads) return visit.template operator()<T, N, 2>(threads(2 * N));
    visit.template operator()<T, N, 1>(threads(N));
  });
}

}  // namespace

void execute(Device& device, const ops::Norm& op) {
  with_row_shape({op.in, op.addend, op.sum, op.weight, op.bias, op.out}, [&]<class T, int N, int P>(
                                                                             int threads) {
    const dim3 block(threads, std::max(128 / threads, 1));
    norm_kernel<T, N, P><<<ceil_div(op.in.rows, block.y), block, 0, device.stream()>>>(
        {op.in, op.addend, op.sum, op.weight, op.bias, op.out, op.stats, op.in.rows,
         static_cast<int>(op.in.cols), op.kind == ops::NormKind::kLayer, op.eps});
  });
}

void execute(Device& device, const ops::NormBackward& op) {
  with_row_shape({op.in, op.weight, op.grad_out, op.grad_residual, op.grad_in},
                 [&]<class T, int N, int P>(int threads) {
                   const dim3 block(threads, std::max(128 / threads, 1));
                   int resident = 0;
                   cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                       &resident, norm_backward_kernel<T, N, P>, block.x * block.y, 0);
                   const int64_t blocks = std::min<int64_t>(ceil_div(op.in.rows, block.y),
                                                            resident * device.multiprocessors());
                   norm_backward_kernel<T, N, P><<<blocks, block, 0, device.stream()>>>(
                       {op.in,
                        op.weight,
                        op.grad_out,
                        op.grad_residual,
                        op.grad_in,
                        op.stats,
                        {op.grad_weight.data<float>(), op.grad_bias.data<float>(),
                         op.grad_in_sum.data<float>()},
                        op.in.rows,
                        static_cast<int>(op.in.cols),
                        op.kind == ops::NormKind::kLayer});
                 });
}

}  // namespace weft::cuda
