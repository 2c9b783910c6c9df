// Rounding to fp8, both ways round, in one pass that can also compute an activation or its
// gradient. That pass uses the last call's scale, and finds the largest magnitude. A second launch
// checks that scale, and usually ends at once; otherwise it rounds everything again.

#include <cuda_fp8.h>

#include "backends/cuda/activation.cuh"

namespace weft::cuda {
namespace {

constexpr int kSide = 128;  // Of a block's tile. A thread takes 4 rows of 8 values at a time.
using Pack = Packed<Bf16, 8>;
using Bf16Matrix = Matrix<Bf16, 8>;

// A source loads what it needs for 8 values, and then gives kParts packs, `width` columns apart.
struct Stored {
  static constexpr int kParts = 1;
  Bf16Matrix in;

  __device__ Pack fetch(int64_t r, int c) const { return in.load_packed(r, c); }
  __device__ void give(int64_t, int, const Pack& loaded, Floats<8>* parts) const {
    parts[0] = unpack(loaded);
  }
};

template <Nonlinearity kKind, bool kGated>
struct Activated {
  static constexpr int kParts = 1;
  struct Loaded {
    Pack x, up;
  };
  Bf16Matrix in, out;
  int width;

  __device__ Loaded fetch(int64_t r, int c) const {
    return {in.load_packed(r, c), kGated ? in.load_packed(r, width + c) : Pack{}};
  }
  __device__ void give(int64_t r, int c, const Loaded& loaded, Floats<8>* parts) const {
    parts[0] = Activator<kKind>().forward(kGated, unpack(loaded.x), unpack(loaded.up));
    if (out) out.store(r, c, parts[0]);
  }
};

template <Nonlinearity kKind, bool kGated>
struct Differentiated {
  static constexpr int kParts = kGated ? 2 : 1;
  struct Loaded {
    Pack x, up, grad;
  };
  Bf16Matrix in, grad_out, grad_in, out;
  int width;

  __device__ Loaded fetch(int64_t r, int c) const {
    return {in.load_packed(r, c), kGated ? in.load_packed(r, width + c) : Pack{},
            grad_out.load_packed(r, c)};
  }
  __device__ void give(int64_t r, int c, const Loaded& loaded, Floats<8>* parts) const {
    const auto all = Activator<kKind>().backward(kGated, unpack(loaded.x), unpack(loaded.up),
                                                 unpack(loaded.grad));
    parts[0] = all.grad_x;
    if constexpr (kGated) parts[1] = all.grad_up;
    if (!grad_in) return;
    grad_in.store(r, c, all.grad_x);
    if (kGated) grad_in.store(r, width + c, all.grad_up);
    if (out) out.store(r, c, all.result);
  }
};

struct Attempt {
  float peak, scale;
};

struct Target {
  Matrix<uint8_t> values, transposed;
  float *last_scale, *scale;
  Attempt* attempt;
  int rows, width;  // Of each part.
};

template <DType kType>
__device__ uint32_t round_four(const Floats<8>& x, int first, float factor) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({x[i] * factor, x[i + 1] * factor}, __NV_SATFINITE,
                                    kType == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  };
  return two(first) | two(first + 2) << 16;
}

// Transposes 4 × 4 bytes.
__device__ void turn(uint32_t (&w)[4]) {
  const uint32_t a = __byte_perm(w[0], w[1], 0x5140), b = __byte_perm(w[2], w[3], 0x5140);
  const uint32_t c = __byte_perm(w[0], w[1], 0x7362), d = __byte_perm(w[2], w[3], 0x7362);
  w[0] = __byte_perm(a, b, 0x5410), w[1] = __byte_perm(a, b, 0x7632);
  w[2] = __byte_perm(c, d, 0x5410), w[3] = __byte_perm(c, d, 0x7632);
}

// Returns this thread's largest magnitude.
template <DType kType, class Source>
__device__ float round_tile(const Source& source, const Target& to, int tile, float scale) {
  constexpr int kParts = Source::kParts;
  __shared__ uint4
      columns[kParts][kSide][8];  // A column's 16-byte runs, shuffled against conflicts.
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  // In bands, the transpose is written in long runs too.
  const int2 place = in_bands(tile, ceil_div(to.rows, kSide), ceil_div(to.width, kSide));
  const int top = place.x * kSide, left = place.y * kSide, col = left + 8 * x;
  const float factor = 1 / scale;
  float peak = 0;
#pragma unroll 1
  for (int quad = y; quad < kSide / 4; quad += 16) {
    const int row = top + 4 * quad;
    decltype(source.fetch(0, 0)) loaded[4];
    uint32_t words[kParts][2][4] = {};
    // Clamped at the edges: under a condition, the loads spill registers and wait for each other.
#pragma unroll
    for (int r = 0; r < 4; ++r)
      loaded[r] = source.fetch(min(row + r, to.rows - 1), min(col, to.width - 8));
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (row + r >= to.rows || col >= to.width) continue;
      Floats<8> parts[kParts];
      source.give(row + r, col, loaded[r], parts);
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        // Through bf16, as a second pass may read the stored values and must give the same bytes.
        if constexpr (!std::is_same_v<Source, Stored>) parts[p] = unpack(pack<Bf16>(parts[p]));
#pragma unroll
        for (int i = 0; i < 8; ++i) peak = fmaxf(peak, fabsf(parts[p][i]));
        words[p][0][r] = round_four<kType>(parts[p], 0, factor);
        words[p][1][r] = round_four<kType>(parts[p], 4, factor);
        reinterpret_cast<uint2&>(to.values(row + r, p * to.width + col)) = {words[p][0][r],
                                                                            words[p][1][r]};
      }
    }
    if (!to.transposed) continue;
#pragma unroll
    for (int i = 0; i < 8 * kParts; ++i) {
      uint32_t(&four)[4] = words[i / 8][i / 4 % 2];
      if (i % 4 == 0) turn(four);
      reinterpret_cast<uint32_t*>(columns[i / 8][8 * x + i % 8])[quad ^ (x % 8 * 4)] = four[i % 4];
    }
  }
  if (!to.transposed) return peak;
  __syncthreads();
  for (int i = threadIdx.x; i < kParts * kSide * 8; i += blockDim.x) {
    const int p = i / (8 * kSide), c = i / 8 % kSide, run = i % 8;
    if (left + c >= to.width || top + 16 * run >= to.rows) continue;
    reinterpret_cast<uint4&>(to.transposed(p * to.width + left + c, top + 16 * run)) =
        columns[p][c][run ^ (c / 8 % 8)];
  }
  __syncthreads();
  return peak;
}

template <DType kType, class Source>
__global__ void __launch_bounds__(256, 2) attempt_kernel(Source source, Target to) {
  const float peak = across_row<Larger>(round_tile<kType>(source, to, blockIdx.x, *to.last_scale));
  if (threadIdx.x != 0) return;
  atomicMax(reinterpret_cast<int*>(&to.attempt->peak), __float_as_int(peak));
  if (blockIdx.x == 0) to.attempt->scale = *to.last_scale;
}

template <DType kType, class Source>
__global__ void __launch_bounds__(256) correction_kernel(Source source, Target to, int tiles) {
  const float scale = ops::fp8_scale(to.attempt->peak, kType);
  if (blockIdx.x == 0 && threadIdx.x == 0) *to.last_scale = *to.scale = scale;
  if (scale == to.attempt->scale) return;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
    round_tile<kType>(source, to, tile, scale);
}

template <DType kType, class Source>
void launch_rounding(Device& device, const ops::Quantize& op, const Source& source) {
  Target to{op.out.values,
            op.out.transposed,
            op.last_scale.data<float>(),
            op.out.scale.data<float>(),
            reinterpret_cast<Attempt*>(device.workspace(sizeof(Attempt))),
            static_cast<int>(op.in.rows),
            static_cast<int>(op.in.cols / Source::kParts)};
  const auto tiles = [&] {
    return static_cast<int>(ceil_div(to.rows, kSide) * ceil_div(to.width, kSide));
  };
  const auto correct = [&]<class Again>(const Again& again) {
    to.width = static_cast<int>(op.in.cols / Again::kParts);
    correction_kernel<kType>
        <<<2 * device.multiprocessors(), 256, 0, device.stream()>>>(again, to, tiles());
  };
  check(cudaMemsetAsync(to.attempt, 0, sizeof(Attempt), device.stream()), "clearing");
  attempt_kernel<kType><<<tiles(), 256, 0, device.stream()>>>(source, to);
  // Values that were kept may have overwritten what they came from.
  if (op.keeps_in) return correct(Stored{op.in});
  correct(source);
}

// False where there is no kernel for the whole.
bool quantize_fused(Device& device, const ops::Quantize& op) {
  const Tensor kept = op.keeps_in ? op.in : Tensor();
  if (const auto* forward = std::get_if<ops::Activation>(&op.prologue)) {
    return op.out.values.dtype == DType::kE4M3 && can_pack({forward->in, forward->out}, 8) &&
           with_usual_activation(*forward, [&]<Nonlinearity kKind, bool kGated>() {
             launch_rounding<DType::kE4M3>(
                 device, op,
                 Activated<kKind, kGated>{forward->in, kept, static_cast<int>(op.in.cols)});
           });
  }
  const auto& backward = std::get<ops::ActivationBackward>(op.prologue);
  return op.out.values.dtype == DType::kE5M2 && !backward.grad_in_sum &&
         (op.keeps_in || !backward.out) &&
         can_pack({backward.in, backward.grad_out, backward.grad_in, backward.out}, 8) &&
         with_usual_activation(backward, [&]<Nonlinearity kKind, bool kGated>() {
           launch_rounding<DType::kE5M2>(
               device, op,
               Differentiated<kKind, kGated>{backward.in, backward.grad_out, kept, backward.out,
                                             static_cast<int>(backward.grad_out.cols)});
         });
}

}  // namespace

bool execute(Device& device, const ops::Quantize& op) {
  if (!op.is_plain()) return quantize_fused(device, op);
  if (op.out.values.dtype == DType::kE4M3) {
    launch_rounding<DType::kE4M3>(device, op, Stored{op.in});
  } else {
    launch_rounding<DType::kE5M2>(device, op, Stored{op.in});
  }
  return true;
}

}  // namespace weft::cuda
