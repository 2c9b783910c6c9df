#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

template <class T>
void fill(Device& device, const ops::Fill& op) {
  for_each_pack<1>(device, 1, op.out.size(),
                   [out = op.out.data<T>(), value = op.value] __device__(int64_t, int64_t i) {
                     out[i] = value;
                   });
}

template <class T>
void fill_normal(Device& device, const ops::FillNormal& op) {
  const Matrix<T> out = op.out;
  for_each_pack<1>(
      device, op.out.rows, op.out.cols,
      [=, key = op.key, stddev = op.stddev, first = op.first, pitch = op.pitch] __device__(
          int64_t r, int64_t c) { out(r, c) = stddev * key.normal(first + r * pitch + c); });
}

template <class In, class Out, int N>
void copy(Device& device, const ops::Copy& op) {
  const Matrix<In, N> in = op.in;
  const Matrix<Out, N> out = op.out;
  for_each_pack<N>(device, op.out.rows, op.out.cols,
                   [=, accumulate = op.accumulate] __device__(int64_t r, int64_t c) {
                     Floats<N> values = in.load(r, c);
                     if (accumulate) values += out.load(r, c);
                     out.store(r, c, values);
                   });
}

template <class T, int N>
void gather(Device& device, const ops::GatherRows& op) {
  const Matrix<T, N> table = op.table, out = op.out;
  const int32_t* index = op.index.data<int32_t>();
  for_each_pack<N>(
      device, op.out.rows, op.out.cols,
      [=, rows = op.table.rows, accumulate = op.accumulate] __device__(int64_t r, int64_t c) {
        Floats<N> values = index[r] >= 0 && index[r] < rows ? table.load(index[r], c) : Floats<N>{};
        if (accumulate) values += out.load(r, c);
        out.store(r, c, values);
      });
}

// One value a thread, so that a warp's atomic additions share their sectors.
template <class T>
void scatter(Device& device, const ops::ScatterRows& op) {
  const Matrix<T> in = op.in;
  const Matrix<float> table = op.table;
  const int32_t* index = op.index.data<int32_t>();
  for_each_warp(device, op.in.rows,
                [=, rows = op.table.rows, cols = op.in.cols] __device__(int64_t r, int lane) {
                  const int32_t target = index[r];
                  if (target < 0 || target >= rows) return;
#pragma unroll 8
                  for (int64_t c = lane; c < cols; c += 32)
                    atomicAdd(&table(target, c), static_cast<float>(__ldg(&in(r, c))));
                });
}

template <class T, int N>
void column_sum(Device& device, const ops::ColumnSum& op) {
  const Matrix<T, N> in = op.in;
  for_each_pack_summing<N>(device, op.in.rows, op.in.cols, op.out.data<float>(),
                           [=] __device__(int64_t r, int64_t c) { return in.load(r, c); });
}

// totals[block] (+)= that block's share. A second launch of one block joins them, so that the order
// of the sum is fixed.
template <int N>
__global__ void sum_kernel(Matrix<float, N> in, int64_t count, bool squares, float* totals) {
  float sum = 0;
#pragma unroll 4
  for (int64_t i = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N; i < count;
       i += int64_t{gridDim.x} * blockDim.x * N) {
    const Floats<N> values = in.load(0, i);
    for (int j = 0; j < N; ++j) sum += squares ? values[j] * values[j] : values[j];
  }
  sum = across_row(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = gridDim.x == 1 ? *totals + sum : sum;
}

template <int N>
void adamw(Device& device, const ops::AdamW& op) {
  const Matrix<float, N> master = op.master, grads = op.grad, means = op.mean,
                         variances = op.variance;
  const Matrix<Bf16, N> rounded = op.compute_weights;
  for_each_pack<N>(device, 1, op.master.cols, [=, rule = op.rule] __device__(int64_t, int64_t c) {
    const Floats<N> grad = grads.load(0, c);
    Floats<N> weight = master.load(0, c), mean = means.load(0, c), variance = variances.load(0, c);
    for (int i = 0; i < N; ++i) rule.apply(grad[i], weight[i], mean[i], variance[i]);
    master.store(0, c, weight);
    means.store(0, c, mean);
    variances.store(0, c, variance);
    grads.store(0, c, {});
    if (rounded) rounded.store(0, c, weight);
  });
}

}  // namespace

void execute(Device& device, const ops::Fill& op) {
  if (op.value == 0)
    return check(cudaMemsetAsync(op.out.data(), 0, op.out.bytes(), device.stream()), "clearing");
  with_type(op.out.dtype, [&]<class T>() { fill<T>(device, op); });
}

void execute(Device& device, const ops::FillNormal& op) {
  with_type(op.out.dtype, [&]<class T>() { fill_normal<T>(device, op); });
}

void execute(Device& device, const ops::Copy& op) {
  with_packs({op.in, op.out}, [&]<class In, int N>() {
    with_type(op.out.dtype, [&]<class Out>() { copy<In, Out, N>(device, op); });
  });
}

void execute(Device& device, const ops::GatherRows& op) {
  with_packs({op.table, op.out}, [&]<class T, int N>() { gather<T, N>(device, op); });
}

void execute(Device& device, const ops::ScatterRows& op) {
  with_type(op.in.dtype, [&]<class T>() { scatter<T>(device, op); });
}

void execute(Device& device, const ops::ColumnSum& op) {
  with_packs({op.in}, [&]<class T, int N>() { column_sum<T, N>(device, op); });
}

void execute(Device& device, const ops::Sum& op) {
  const int64_t blocks =
      std::min<int64_t>(ceil_div(op.in.cols, 16384), 2 * device.multiprocessors());
  float* totals =
      blocks == 1 ? op.out.data<float>() : reinterpret_cast<float*>(device.workspace(4 * blocks));
  if (can_pack({op.in}, 4)) {
    sum_kernel<4><<<blocks, 1024, 0, device.stream()>>>(op.in, op.in.cols, op.squares, totals);
  } else {
    sum_kernel<1><<<blocks, 1024, 0, device.stream()>>>(op.in, op.in.cols, op.squares, totals);
  }
  if (blocks > 1) execute(device, ops::Sum{Tensor::borrow(totals, DType::kF32, 1, blocks), op.out});
}

void execute(Device& device, const ops::AdamW& op) {
  if (can_pack({op.master, op.grad, op.mean, op.variance, op.compute_weights}, 4))
    return adamw<4>(device, op);
  adamw<1>(device, op);
}

}  // namespace weft::cuda
