// Prepares the arguments of the kernels in flash_attention.cuh, and compiles them for any GPU.

#include "backends/cuda/fast_paths.h"
#include "backends/cuda/flash_attention.cuh"

namespace weft::cuda {
namespace {

using flash::Arguments;
using flash::Kernels;
using flash::Shape;
using tiles::Warps;

constexpr int kSummaryThreads = 256;

// Four lanes share one head of one token.
__global__ void __launch_bounds__(kSummaryThreads)
    summary_kernel(const __grid_constant__ Arguments a, Matrix<Bf16, 8> out,
                   Matrix<Bf16, 8> grad_out) {
  const int64_t pair = (int64_t{blockIdx.x} * kSummaryThreads + threadIdx.x) / 4;
  const int token = pair / a.heads, head = pair % a.heads;
  const int end = token < a.tokens ? (head + 1) * a.value_dim : 0;
  float sum = 0;
  take_turn();
#pragma unroll 4
  for (int col = head * a.value_dim + threadIdx.x % 4 * 8; col < end; col += 32)
    sum += (out.load(token, col) * grad_out.load(token, col)).sum();
  sum = tiles::across_quad(sum);
  if (token >= a.tokens || threadIdx.x % 4 > 0) return;
  a.summary(0, head, token) = kLog2E * a.lse(token, head);
  a.summary(1, head, token) = sum;
}

// No sequence is longer than `longest`.
template <class Op>
Arguments arguments_of(const Device& device, const Op& op, const Tensor& lse, int64_t longest) {
  const ops::Heads& heads = op.heads;
  return {.starts = op.sequences.starts.template data<int32_t>(),
          .sequences = static_cast<int>(op.sequences.count()),
          .tokens = static_cast<int>(op.q.rows),
          .heads = static_cast<int>(heads.query_heads),
          .kv_heads = static_cast<int>(heads.kv_heads),
          .dim = static_cast<int>(heads.dim),
          .value_dim = static_cast<int>(heads.v_dim()),
          .window = static_cast<int>(heads.window > 0 ? std::min(heads.window, longest) : longest),
          .scale = heads.scale,
          .inner = heads.cap > 0 ? heads.scale / heads.cap : 0,
          .outer = kLog2E * (heads.cap > 0 ? heads.cap : heads.scale),
          .q = op.q,
          .k = op.k,
          .v = op.v,
          .out = op.out,
          .sinks = op.sinks,
          .lse = {lse.data<float>(), heads, op.sequences},
          .shared_memory = static_cast<size_t>(device.generation().shared_memory)};
}

// These shapes fit in the 99 KiB of the smallest GPUs.
template <class Kind>
Kind kernels_for(const Device& device, const Arguments& a) {
  if (device.generation().is_hopper()) return flash::hopper_kernels<Kind>(a);
  return flash::narrowest<
      Kind, Shape<Warps, 64, 64, 64, 64, 64, 4, 3>, Shape<Warps, 128, 128, 64, 32, 32, 3, 2>,
      Shape<Warps, 192, 128, 64, 32, 32, 2, 2>, Shape<Warps, 256, 256, 64, 32, 16, 2, 2>,
      Shape<Warps, 256, 256, 32, 16, 16, 2, 2, 2>>(a);
}

// Leaves out the first `singles` sequences, which have one token each. Their blocks would be last.
template <class Kind>
void run_forward(Device& device, const Arguments& a, int singles) {
  const Kind kernel = kernels_for<Kind>(device, a);
  const int blocks = (a.tiles(kernel.rows) - singles / kernel.rows - singles) * a.heads;
  allow_shared(device, kernel.forward, kernel.forward_bytes);
  launch_dependent(device, kernel.forward, {dim3(blocks), kernel.threads, kernel.forward_bytes}, a);
}

// A block that owns early keys meets all the later queries of its whole group. With few KV heads it
// would still be running when all else is done, so the group is cut into parts.
int parts_of_group(const Device& device, const ops::AttentionBackward& op, const Arguments& a,
                   const Kernels& kernels) {
  // Work is counted in pairs of a query and a key. Starting and ending a block costs about as much
  // as three squares of them, and the blocks of the longest kind do about half of all the work.
  const double rows = kernels.rows;
  const double longest =
      rows * std::min<int64_t>(op.sequences.longest(), a.window) * op.heads.group();
  const double pairs = ops::attention_flops(op.heads, op.sequences, 1) / 2;
  const double all = 2 * (pairs + 3 * rows * a.tokens * a.heads);
  const double at_once = device.multiprocessors() * kernels.backward_blocks;
  return std::min<double>(std::ceil(longest * at_once / all), most_group_parts(op.heads));
}

// parts: [tokens, KV heads * count * dim], for the keys and then for the values.
void add_up_parts(Device& device, const Tensor& parts, int count,
                  const ops::AttentionBackward& op) {
  const Matrix<Bf16, 8> from = parts, grad_k = op.grad_k, grad_v = op.grad_v;
  const int key_cols = op.k.cols, key_dim = op.heads.dim, value_dim = op.heads.v_dim();
  for_each_pack<8>(
      device, parts.rows, op.heads.cache_width(), [=] __device__(int64_t token, int col) {
        const bool is_key = col < key_cols;
        const int dim = is_key ? key_dim : value_dim, own = is_key ? col : col - key_cols;
        const int first = (col - own % dim) * count + own % dim;
        Floats<8> sum = {};
        for (int part = 0; part < count; ++part) sum += from.load(token, first + part * dim);
        (is_key ? grad_k : grad_v).store(token, own, sum);
      });
}

// The share of the one-pass kernel's time that would go to pairs that the mask leaves. Time is
// counted in its steps. Blocks of one length run in waves, and others end at random.
double one_pass_efficiency(const Device& device, const ops::AttentionBackward& op, int parts) {
  const int resident = op.heads.dim == 64 ? 2 : 1;
  const double overhead = 4.0 / resident + (parts > 1 ? 2 : 0);  // Of a block.
  const int64_t heads = ceil_div(op.heads.group(), parts);
  double blocks = 0, steps = 0, longest = 0;
  for (int64_t s = 0; s < op.sequences.count(); ++s) {
    const int64_t length = op.sequences.host[s + 1] - op.sequences.host[s];
    const double count = ceil_div(length, 2 * kOnePassKeys) * op.heads.kv_heads * parts;
    const double each = (ceil_div(length, kOnePassQueries) + 2) * heads + overhead;
    blocks += count, steps += count * each, longest = std::max(longest, each);
  }
  const double at_once = device.multiprocessors() * resident;
  const double time = is_dense(op.sequences) ? std::ceil(blocks / at_once) * longest
                                             : std::max(steps / at_once + longest / 2, longest);
  const double pairs = ops::attention_flops(op.heads, op.sequences, 1) / 2;
  return pairs / (kOnePassKeys * kOnePassQueries) / (at_once * time);
}

bool is_packable(const ops::AttentionBackward& op) {
  return can_pack({op.q, op.k, op.v, op.out, op.grad_out, op.grad_q, op.grad_k, op.grad_v}, 8);
}

// Completes `a`, with a workspace of `bytes`, and calls launch().
template <class Launch>
void run_backward(Device& device, const ops::AttentionBackward& op, Arguments& a, int64_t bytes,
                  const Launch& launch) {
  std::byte* workspace = device.workspace(bytes);
  const Tensor parts =
      Tensor::borrow(workspace, DType::kBF16, a.tokens, a.parts * op.heads.cache_width());
  a.summaries = reinterpret_cast<float*>(workspace + (a.parts > 1 ? parts.bytes() : 0));
  a.grad_out = op.grad_out;
  a.grad_q = op.grad_q;
  a.grad_k = a.parts > 1 ? parts.slice_cols(0, a.parts * op.k.cols) : op.grad_k;
  a.grad_v = a.parts > 1 ? parts.slice_cols(a.parts * op.k.cols, a.parts * op.v.cols) : op.grad_v;
  launch();
  if (a.parts > 1) add_up_parts(device, parts, a.parts, op);
}

}  // namespace

bool run_flash_attention(Device& device, const ops::Attention& op) {
  if (!flash_takes(op.heads) || !can_pack({op.q, op.k, op.v, op.out}, 8)) return false;
  run_forward<Kernels>(device, arguments_of(device, op, op.lse, op.q.rows), 0);
  return true;
}

bool run_flash_attention(Device& device, const ops::PagedAttention& op) {
  if (!flash_takes(op.heads) || !can_pack({op.q, op.k, op.v, op.cache, op.out}, 8)) return false;
  Arguments a = arguments_of(device, op, Tensor(), op.context);
  a.cache = CachePages<Bf16>(op);
  a.positions = op.positions.data<int32_t>();
  const int singles = op.sequences.leading_singles();
  if (singles > 0) flash::decode(device, a, singles);
  if (singles == a.sequences) return true;
  store_in_cache<Bf16, 8>(device, op, singles);
  run_forward<flash::PrefillKernel>(device, a, singles);
  return true;
}

bool run_flash_attention(Device& device, const ops::AttentionBackward& op) {
  if (!flash_takes(op.heads) || !is_packable(op)) return false;
  Arguments a = arguments_of(device, op, op.lse, op.q.rows);
  const Kernels kernels = kernels_for<Kernels>(device, a);
  a.parts = parts_of_group(device, op, a, kernels);
  run_backward(device, op, a, flash_workspace(op.heads, a.tokens, a.parts), [&] {
    launch_dependent(device, summary_kernel,
                     {dim3(ceil_div(4 * op.lse.size(), kSummaryThreads)), kSummaryThreads}, a,
                     op.out, op.grad_out);
    const int blocks =
        a.tiles(kernels.rows) * (a.heads + kernels.kinds_of_key_block * a.kv_heads * a.parts);
    allow_shared(device, kernels.backward, kernels.backward_bytes);
    launch_dependent(device, kernels.backward,
                     {dim3(blocks), kernels.threads, kernels.backward_bytes}, a);
  });
  return true;
}

bool run_one_pass(Device& device, const ops::AttentionBackward& op, double least_efficiency) {
  const int64_t sequences = op.sequences.count();
  if (!device.generation().is_hopper() || device.is_deterministic() || !one_pass_takes(op.heads) ||
      !is_packable(op) || op.q.rows < sequences * kLeastOnePassLength)
    return false;
  Arguments a = arguments_of(device, op, op.lse, op.q.rows);
  double best = 0;
  for (int parts = 1; parts <= most_group_parts(op.heads); ++parts) {
    if (const double efficiency = one_pass_efficiency(device, op, parts); efficiency > best)
      best = efficiency, a.parts = parts;
  }
  if (best < least_efficiency) return false;
  run_backward(device, op, a, one_pass_workspace(op.heads, a.tokens, sequences, a.parts),
               [&] { flash::backward_in_one_pass(device, a, op); });
  return true;
}

}  // namespace weft::cuda
