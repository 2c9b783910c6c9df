// Which operations the chunked kernels take, and the order in which they run.

#include "backends/cuda/fast_paths.h"
#include "backends/cuda/recurrent/chunks.cuh"

namespace weft::cuda {
namespace {

using namespace recurrent;

bool fits_chunks(const ops::Recurrence& in, std::initializer_list<Tensor> others) {
  const int64_t dim = in.heads.value_dim;
  return in.q.dtype == DType::kBF16 && in.heads.key_dim == kKeyDim &&
         (dim % 64 == 0 || dim == 80) && can_pack({in.q, in.k, in.v}, 8) && can_pack(others, 8);
}

// out = the sum of the matrices like it that lie one below the other in `parts`.
void add_parts(Device& device, const Tensor& parts, const Tensor& out) {
  const Matrix<Bf16, 8> from = parts, to = out;
  const int64_t rows = out.rows, all_rows = parts.rows;
  for_each_pack<8>(device, rows, out.cols, [=] __device__(int64_t row, int64_t col) {
    Floats<8> sum = {};
    for (int64_t r = row; r < all_rows; r += rows) sum += from.load(r, col);
    to.store(row, col, sum);
  });
}

}  // namespace

bool run_chunked(Device& device, const ops::LinearAttention& op) {
  if (!fits_chunks(op.in, {op.out}) || (op.states && op.in.sequences.count() > 1)) return false;
  const Chunks in(op.in, op.workspace);
  prepare(device, in);
  scan(device, in, op);
  return true;
}

bool run_chunked(Device& device, const ops::LinearAttentionBackward& op) {
  if (!fits_chunks(op.in, {op.grad_out, op.grad_q, op.grad_k, op.grad_v})) return false;
  const Chunks in(op.in, op.workspace);
  // The parts of q's and k's gradients have the room of y, which only the delta rule needs.
  if (in.delta_rule && in.parts > 1) return false;
  kernels::RecurrentRoom room(op.workspace);
  room.take(1, ops::LinearAttention::workspace_size(op.in.heads, in.tokens));
  const auto take = [&](int64_t rows, int64_t cols) {
    return Tensor::over(room.take(rows, cols / 2).memory, DType::kBF16, rows, cols);
  };
  const auto take_states = [&] {
    return take(in.count, op.in.heads.state_size()).data<StateStrip>();
  };
  const auto take_parts = [&](const Tensor& sum) {
    return in.parts > 1 ? take(in.parts * sum.rows, sum.cols) : sum;
  };
  const Scanned scanned{op.grad_out, in.delta_rule ? take(in.tokens, op.in.v.cols) : op.in.v,
                        op.grad_v, take_states(), take_states()};
  const Tensor grad_q = take_parts(op.grad_q), grad_k = take_parts(op.grad_k);

  prepare(device, in);
  scan_both_ways(device, in, scanned);
  find_gradients(device, in, scanned, grad_q, grad_k, op.grad_log_decay, op.grad_beta);
  if (in.parts > 1) {
    add_parts(device, grad_q, op.grad_q);
    add_parts(device, grad_k, op.grad_k);
  }
  return true;
}

}  // namespace weft::cuda
