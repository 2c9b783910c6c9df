// The thin matmul for tiles of 16 to 128 rows. The weight is the left operand of wgmma, and each
// group of four warps multiplies 64 of its rows. One more warp starts the weight's copies into a
// ring of stages, and another the input's. A tile's width is chosen so that every multiprocessor
// gets an equal share, and a block takes half of the shared memory, so that the next matmul's can
// fetch its weight meanwhile.

#include <bit>

#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/hopper/tensor_map.cuh"
#include "backends/cuda/thin/result.cuh"

namespace weft::cuda::hopper {
namespace {

constexpr int kWidestTile = 192;
constexpr int kWeightFetcher = kWidestTile / 16, kInputFetcher = kWeightFetcher + 1;  // Warps.
constexpr int kThinWarps = kInputFetcher + 1;
constexpr int kPanelRowBytes = 2 * kDepth;
constexpr int kBarrierBytes = 1024, kMostThinStages = 32;

struct ThinProblem {
  CUtensorMap input, weight, lora_input, lora_weight;
  thin::Result result;
  int rows, cols;               // Of a tile.
  int main_panels, all_panels;  // LoRA's follow the main matmul's.
  int stages, stage_panels;
  thin::Overlap overlap;

  __device__ bool is_lora(int panel) const { return panel >= main_panels; }
  __device__ int depth_of(int panel) const {
    return (is_lora(panel) ? panel - main_panels : panel) * kDepth;
  }
};

// Shared memory has the barriers, and then the stages. A stage has a few panels, each of which is
// kDepth columns of the tile's weights and of the input.
template <int kRows>
struct PanelRing {
  const ThinProblem& p;
  uint32_t base = start_of_room();
  int stage = 0;
  uint32_t parity = 0;

  __device__ uint32_t weight(int i) const {
    return base + kBarrierBytes + (stage * p.stage_panels + i) * (p.cols + kRows) * kPanelRowBytes;
  }
  __device__ uint32_t input(int i) const { return weight(i) + p.cols * kPanelRowBytes; }
  __device__ Barrier filled() const { return {base + 16 * stage}; }
  __device__ Barrier emptied() const { return {base + 16 * stage + 8}; }

  // visit(first panel, count) for each stage's worth of this block's share of the panels.
  template <class Visitor>
  __device__ void for_each_stage(const Visitor& visit) {
    const int last = (blockIdx.x + 1) * p.all_panels / gridDim.x;
#pragma unroll 1
    for (int first = blockIdx.x * p.all_panels / gridDim.x; first < last; first += p.stage_panels) {
      visit(first, min(p.stage_panels, last - first));
      if (++stage == p.stages) stage = 0, parity ^= 1;
    }
  }
  // fetch(panel, its index in the stage) starts the copies of `rows` rows.
  template <class Fetch>
  __device__ void fill(int rows, const Fetch& fetch) {
    for_each_stage([&](int first, int count) {
      emptied().wait(parity ^ 1);
      filled().arrive_expecting(count * rows * kPanelRowBytes);
#pragma unroll 1
      for (int i = 0; i < count; ++i) fetch(first + i, i);
    });
  }
};

template <int kRows>
__device__ void fetch_weight(const ThinProblem& p, PanelRing<kRows> ring) {
  const int each = p.result.gated ? p.cols / 2 : p.cols, top = blockIdx.y * each;
  if (!p.overlap.is_settled) await_earlier_kernels();
  ring.fill(p.cols, [&](int panel, int i) {
    const CUtensorMap& map = p.is_lora(panel) ? p.lora_weight : p.weight;
    stream_box(map, top, p.depth_of(panel), ring.weight(i), ring.filled());
    if (!p.result.gated) return;
    stream_box(map, p.result.width + top, p.depth_of(panel), ring.weight(i) + each * kPanelRowBytes,
               ring.filled());
  });
}

template <int kRows>
__device__ void fetch_input(const ThinProblem& p, PanelRing<kRows> ring) {
  prefetch_map(p.input);
  if (p.all_panels > p.main_panels) prefetch_map(p.lora_input);
  await_earlier_kernels();
  ring.fill(kRows, [&](int panel, int i) {
    copy_box(p.is_lora(panel) ? p.lora_input : p.input, 0, p.depth_of(panel), ring.input(i),
             ring.filled());
  });
}

// Past the tile's width, the last group multiplies whatever follows, and that isn't stored.
template <int kRows>
__device__ void multiply_panels(PanelRing<kRows> ring, int group, float (&sums)[kRows / 2]) {
  pin(sums);
  ring.for_each_stage([&](int, int count) {
    ring.filled().wait(ring.parity);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      start_panel(sums, describe_operand(ring.weight(i) + group * kSquareBytes),
                  describe_operand(ring.input(i)));
    }
    await_batches(sums);
    if (threadIdx.x % 32 == 0) ring.emptied().arrive();
  });
}

// The grid is the shares of the depth, by the tiles.
template <int kRows>
__global__ void __launch_bounds__(32 * kThinWarps, kRows > 64 ? 1 : 2)
    thin_kernel(const __grid_constant__ ThinProblem p) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int multipliers = (p.cols + 63) / 64 * 4;  // Warps.
  if (p.overlap.is_short) let_next_kernel_start();
  for (int stage = warp; stage < p.stages && lane == 0; stage += kThinWarps) {
    const PanelRing<kRows> own{.p = p, .stage = stage};
    own.filled().init(2);
    own.emptied().init(multipliers);
    publish_barriers();
  }
  __syncthreads();

  const PanelRing<kRows> ring{p};
  float sums[kRows / 2] = {};
  if (warp < multipliers) {
    multiply_panels(ring, warp / 4, sums);
    let_next_kernel_start();
  } else {
    if (warp == kWeightFetcher && lane == 0) fetch_weight(p, ring);
    if (warp == kInputFetcher && lane == 0) fetch_input(p, ring);
    __syncwarp();  // Or the other lanes' wait would hold up the early copies.
  }
  await_earlier_kernels();
  __syncthreads();
  const thin::TileSums totals{&in_room<Packed<float, 4>>(ring.weight(0)), p.cols};
  if (warp < multipliers) {
#pragma unroll
    for (int j = 0; j < kRows / 8; ++j) totals.store(8 * j, 16 * warp, &sums[4 * j]);
  }
  thin::finish_tile(p.result, {0, 0, p.rows}, totals);
}

struct Tiling {
  int splits, cols;
};

// A large weight gets two blocks for each multiprocessor, which keep more copies in flight. A small
// one's depth is split until its tiles are 48 to 96 wide, while a block still has a few panels.
Tiling tiling_of(const Device& device, const ops::Matmul& op, int parts, int resident) {
  constexpr int64_t kLargeBytes = 30 << 20, kUsualCols = 96;
  const int64_t width = op.out.cols, multiprocessors = device.multiprocessors();
  const bool is_large = op.b.bytes() > kLargeBytes;
  const int64_t most =
      std::min<int64_t>(kUsualCols * multiprocessors / width, op.a.cols / kDepth / 4);
  const int splits =
      std::bit_floor<unsigned>(std::clamp<int64_t>(most, 1, is_large ? 2 : thin::kMostSplits));
  const int64_t at_once = (is_large ? resident : 1) * multiprocessors / splits;
  const int64_t tiles = round_up(ceil_div(width, kWidestTile), at_once);
  return {splits, static_cast<int>(round_up(ceil_div(width, tiles), 8 * parts))};
}

template <int kRows>
void launch_thin(Device& device, const ops::FusedMatmul& op) {
  constexpr int kResident = kRows > 64 ? 1 : 2;
  constexpr int kRingBytes = 200 * 1024 / kResident;
  constexpr int kStageBytes = 32 * 1024;
  const ops::Matmul& main = op.matmul;
  const thin::Result result = thin::result_of(op);
  const auto [splits, cols] = tiling_of(device, main, result.parts(), kResident);
  const int each = cols / result.parts(), panel_bytes = (cols + kRows) * kPanelRowBytes;
  const int main_panels = ceil_div(main.a.cols, kDepth);
  const int all_panels = main_panels + ceil_div(op.lora_a.cols, kDepth);
  const int stage_panels = std::max(kStageBytes / panel_bytes, 1);
  const int stages = std::min<int>({kRingBytes / (stage_panels * panel_bytes), kMostThinStages,
                                    static_cast<int>(ceil_div(all_panels, splits * stage_panels))});
  const ThinProblem problem{map_of(main.a, kRows),
                            map_of(main.b, each),
                            map_of(op.lora_a, kRows),
                            map_of(op.lora_b, each),
                            result,
                            static_cast<int>(main.a.rows),
                            cols,
                            main_panels,
                            all_panels,
                            stages,
                            stage_panels,
                            thin::overlap_of(device, op, op.matmul.b)};
  const int overhang = (round_up(cols, 64) - cols) * kPanelRowBytes;
  const int bytes =
      1024 + kBarrierBytes +
      std::max(stages * stage_panels * panel_bytes + overhang, thin::TileSums::bytes(kRows, cols));
  allow_shared(device, thin_kernel<kRows>, kRingBytes + 2048 + kSquareBytes);
  launch_dependent(device, thin_kernel<kRows>,
                   {dim3(splits, ceil_div(result.width, each)), 32 * kThinWarps, bytes, splits},
                   problem);
}

}  // namespace

// Over 64 rows, cuBLAS is as fast unless it would need further launches for LoRA.
bool multiply_thin(Device& device, const ops::FusedMatmul& op) {
  const int64_t rows = op.matmul.a.rows;
  if (!device.generation().is_hopper() || !device.has_sm90_launches() || op.matmul.groups ||
      rows > (op.lora_a ? 128 : 64))
    return false;
  const auto launch = rows <= 16   ? launch_thin<16>
                      : rows <= 32 ? launch_thin<32>
                      : rows <= 64 ? launch_thin<64>
                                   : launch_thin<128>;
  launch(device, op);
  return true;
}

}  // namespace weft::cuda::hopper
