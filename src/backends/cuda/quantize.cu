// Rounding to fp8 in a pass of its own, which can also compute an activation or its gradient.

#include "backends/cuda/fp8.cuh"

namespace weft::cuda {
namespace {

constexpr int kSide = 128;  // Of a block's tile, which has a patch for each warp.
constexpr int kThreads = 32 * kSide / fp8::kPatchRows * kSide / fp8::kPatchCols;

// `width` is that of each part of `in`.
template <class Round>
__global__ void __launch_bounds__(kThreads, 2)
    rounding_kernel(fp8::Rows in, int rows, int width, Round round, fp8::Scales scales) {
  take_turn();
  fp8::Rounders rounders;
  if (!scales.begin(rounders)) return;
  const int warp = threadIdx.x / 32, down = ceil_div(rows, kSide), across = ceil_div(width, kSide);
  for (int tile = blockIdx.x; tile < down * across; tile += gridDim.x) {
    // In bands, the transpose is written in long runs too.
    const int2 place = in_bands(tile, down, across);
    const auto at = fp8::Square::in_patch(place.x * kSide + warp / 2 * fp8::kPatchRows,
                                          place.y * kSide + warp % 2 * fp8::kPatchCols, rows);
    if (at.left >= width) continue;
    fp8::Pack loaded[8][Round::kParts];
#pragma unroll
    for (int r = 0; r < 8; ++r) {
#pragma unroll
      for (int p = 0; p < Round::kParts; ++p)
        loaded[r][p] = in.load_packed(at.nearest(r), p * width + at.left);
    }
    round.template round<false>(
        at, [&](int r, int p) { return loaded[r][p]; }, round.fetch(at), rounders);
  }
  const Floats<2> peaks =
      across_row<Larger>(Floats<2>{{rounders.each[0].peak, rounders.each[1].peak}});
  rounders.each[0].peak = peaks[0], rounders.each[1].peak = peaks[1];
  if (warp == 0) scales.end(rounders);
}

template <class Round>
void launch_rounding(Device& device, const Tensor& in, const Round& round, fp8::Scales scales) {
  const int rows = static_cast<int>(in.rows), width = static_cast<int>(in.cols / Round::kParts);
  scales.launch_twice([&](const fp8::Scales& now) {
    const int blocks = now.corrects() ? 2 * device.multiprocessors()
                                      : ceil_div(rows, kSide) * ceil_div(width, kSide);
    launch_dependent(device, rounding_kernel<Round>, {dim3(blocks), kThreads}, in, rows, width,
                     round, now);
  });
}

template <class Op>
bool run_activation(Device& device, const Op& op, const Tensor& in) {
  return fp8::with_rounding(device, op, [&](const auto& round, const fp8::Scales& scales) {
    launch_rounding(device, in, round, scales);
  });
}

}  // namespace

void execute(Device& device, const ops::Quantize& op) {
  const fp8::Scales scales(device, op.to);
  if (op.to.out.type() == DType::kE4M3)
    return launch_rounding(device, op.in, fp8::RoundValues<DType::kE4M3>(op), scales);
  launch_rounding(device, op.in, fp8::RoundValues<DType::kE5M2>(op), scales);
}

bool execute(Device& device, const ops::Fp8Activation& op) {
  return run_activation(device, op, op.plain.in);
}

bool execute(Device& device, const ops::Fp8ActivationBackward& op) {
  return run_activation(device, op, op.grad_out);
}

}  // namespace weft::cuda
